"""Authenticate users and authorize DAG access, which Airflow does not do for plugin routes."""

from dataclasses import dataclass
from typing import Annotated
from urllib.parse import quote, urlencode, urlsplit

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.base_user import BaseUser
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.api_fastapi.core_api.security import GetUserDep
from fastapi import Depends, Request

from swift_airflow.operators.links import URL_PREFIX, get_base_path, get_base_url
from swift_airflow.plugin import database
from swift_airflow.plugin.exceptions import PageError


@dataclass(frozen=True)
class UserAccess:
    """An authenticated user's access to DAGs in one request."""

    user: BaseUser
    is_in_iframe: bool  # A page in Airflow's iframe cannot navigate to Airflow's UI.

    def can_read_dag(self, dag_id: str) -> bool:
        """Check the XCom read permission, because the pages show XComs and the files they name."""
        return get_auth_manager().is_authorized_dag(
            method="GET",
            access_entity=DagAccessEntity.XCOM,
            details=DagDetails(id=dag_id, team_name=database.get_team_name(dag_id)),
            user=self.user,
        )

    def can_trigger_dag(self, dag_id: str) -> bool:
        return get_auth_manager().is_authorized_dag(
            method="POST",
            access_entity=DagAccessEntity.RUN,
            details=DagDetails(id=dag_id, team_name=database.get_team_name(dag_id)),
            user=self.user,
        )

    def require_dag_access(self, dag_id: str) -> None:
        if not self.can_read_dag(dag_id):
            raise PageError(403, "You may not read this DAG's XComs, and so not its reports.")


def _get_user_access(request: Request, user: GetUserDep) -> UserAccess:
    return UserAccess(user, request.headers.get("Sec-Fetch-Dest") == "iframe")


UserAccessDep = Annotated[UserAccess, Depends(_get_user_access)]


def build_login_url(request: Request) -> str:
    """Build a login URL, valid for any auth manager, that redirects to the requested page."""
    # A reverse proxy may have stripped Airflow's base path from the request.
    page_path = request.scope["path"].removeprefix(get_base_path()).removeprefix(URL_PREFIX)
    base_url = get_base_url()
    if not urlsplit(base_url).netloc:
        base_url = str(request.base_url).rstrip("/")
    next_url = f"{base_url}{URL_PREFIX}{quote(page_path)}"
    if query := request.scope["query_string"].decode(errors="replace"):
        next_url += f"?{query}"
    return f"{get_base_path()}/api/v2/auth/login?{urlencode({'next': next_url})}"
