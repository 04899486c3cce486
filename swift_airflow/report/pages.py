"""Render HTML templates. A page is one file, with no scripts and no external resources."""

from functools import cache

import jinja2

from swift_airflow.report import colors, formatting
from swift_airflow.report.charts import render_profile_chart
from swift_airflow.results import formatting as result_formatting
from swift_airflow.results.drift import format_segment_name

_MAX_OPEN_ALERTS = 20  # A page collapses the others.


def render_page(template_name: str, **context: object) -> str:
    """Render a file of the `templates` directory, escaping every value."""
    return get_jinja_environment().get_template(template_name).render(**context)


@cache
def get_jinja_environment() -> jinja2.Environment:
    """Return the environment of the reports, which the Airflow plugin's pages extend."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "check_title": result_formatting.get_check_title,
        "format_count": formatting.format_count,
        "format_day": formatting.format_day,
        "format_html": formatting.format_html,
        "format_integer": "{:,.0f}".format,
        "format_list": formatting.format_list,
        "format_number": result_formatting.format_number,
        "format_percent": result_formatting.format_percent,
        "format_ratio": formatting.format_ratio,
        "format_rounded": result_formatting.format_rounded,
        "format_segment_name": format_segment_name,
        "metric_title": result_formatting.get_metric_title,
        "sanitize_name": formatting.sanitize_name,
        "sanitize_text": formatting.sanitize_text,
    }
    environment.globals |= {
        "colors": colors,
        "displayed_metrics": formatting.DISPLAYED_METRICS,
        "max_open_alerts": _MAX_OPEN_ALERTS,
        "render_profile_chart": render_profile_chart,
        "titles": formatting.STATUS_TITLES,
    }
    return environment
