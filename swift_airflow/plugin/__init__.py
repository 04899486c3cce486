"""Add the model list, the model history and the task report to Airflow's UI."""

from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from airflow import __version__ as airflow_version
from airflow.plugins_manager import AirflowPlugin

from swift_airflow.operators.links import URL_PREFIX, ReportLink, get_base_path

if TYPE_CHECKING:
    from starlette.types import Receive, Scope, Send

_PLUGIN_PATH = get_base_path() + URL_PREFIX
_MODELS_ROUTE = "swift-models"
_REPORT_TAB_ROUTE = "swift-report"
# Selecting by a template field instead of the class name also matches subclasses.
_SCORE_TASK_SELECTOR = {"task.template_fields": ["history_path"]}
_TASK_PATH = get_base_path() + "/dags/{DAG_ID}/runs/{RUN_ID}/tasks/{TASK_ID}"
# A pulse line, in a blue that is visible on light, dark and selected buttons.
_ICON_URL = "data:image/svg+xml," + quote(
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" fill="none" stroke="#3b93e8" '
    'stroke-width="2.5" stroke-linecap="round" stroke-linejoin="round">'
    '<path d="M2 14h4l2-3 3 3 3-10 3 16 2-6h3"/></svg>'
)


async def _serve_request(scope: Scope, receive: Receive, send: Send) -> None:
    """Delegate to the FastAPI app. It is imported lazily, because every task loads plugins."""
    from swift_airflow.plugin.routes import app

    await app(scope, receive, send)


def _build_model_views() -> list[Any]:
    view = {"href": f"{_PLUGIN_PATH}/models", "destination": "nav", "icon": _ICON_URL}
    button = view | {"name": "Models", "url_route": _MODELS_ROUTE, "nav_top_level": True}
    if tuple(map(int, airflow_version.split(".")[:2])) < (3, 4):  # The link below needs its routes.
        return [button]
    # Airflow leaves a frame where it is unless the route also names a page. So the button links to
    # the list within a second view, which hosts the frame.
    return [
        view | {"name": "Model list", "url_route": _MODELS_ROUTE, "category": "browse"},
        button | {"url_route": f"{_MODELS_ROUTE}{view['href']}"},
    ]


class SwiftPlugin(AirflowPlugin):
    """Adds "Models" to the navigation, and a tab and a button to every score task."""

    name = "swift_airflow"
    fastapi_apps = [{"name": "SWIFT reports", "app": _serve_request, "url_prefix": URL_PREFIX}]
    external_views = [
        *_build_model_views(),
        {
            "name": ReportLink.name,
            "href": _PLUGIN_PATH + "/report/{DAG_ID}/{TASK_ID}/{RUN_ID}?map_index={MAP_INDEX}",
            "destination": "task_instance",
            "url_route": _REPORT_TAB_ROUTE,
            "applies_to": _SCORE_TASK_SELECTOR,
            "icon": _ICON_URL,
        },
    ]
    # A narrow window hides the tab under "More", so add a header button. Airflow 3.3 ignores it.
    ui_actions = [
        {
            "name": ReportLink.name,
            "action_type": "link",
            "destination": "task_instance",
            "href": _TASK_PATH + "/mapped/{MAP_INDEX}/plugin/" + _REPORT_TAB_ROUTE,
            "applies_to": _SCORE_TASK_SELECTOR,
            "icon": _ICON_URL,
        }
    ]
