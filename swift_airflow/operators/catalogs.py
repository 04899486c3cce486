"""Read an Iceberg catalog's properties from the Airflow connection that has its name."""

from typing import Any

from airflow.sdk import Connection
from airflow.sdk.exceptions import AirflowNotFoundException

# Without Airflow's Iceberg provider, the UI does not offer the type "iceberg".
_CATALOG_CONNECTION_TYPES = ("iceberg", "generic", "http", None)


def get_catalog_properties(name: str) -> dict[str, Any]:
    """Return pyiceberg's properties, or {} if no connection with that ID describes a catalog.

    The fields are those of Airflow's Iceberg provider. An AWS connection means its Glue catalog.
    """
    try:
        connection = Connection.get(name)
    except AirflowNotFoundException:
        return {}
    if connection.conn_type == "aws":
        return _get_glue_properties(name)
    if connection.conn_type not in _CATALOG_CONNECTION_TYPES:
        return {}
    # pyiceberg parses its booleans and numbers from strings.
    properties = {
        key: str(value).lower() if isinstance(value, bool | int) else value
        for key, value in connection.extra_dejson.items()
    }
    if connection.host:
        port = f":{connection.port}" if connection.port else ""
        properties["uri"] = connection.host.rstrip("/") + port
    if connection.login and connection.password:
        properties["credential"] = f"{connection.login}:{connection.password}"
    return properties


def _get_glue_properties(aws_conn_id: str) -> dict[str, Any]:
    from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook

    hook = AwsBaseHook(aws_conn_id, client_type="glue")
    credentials = hook.get_credentials()
    properties = {
        "type": "glue",
        "glue.access-key-id": credentials.access_key,
        "glue.secret-access-key": credentials.secret_key,
        "glue.session-token": credentials.token,
        "glue.region": hook.region_name,
        "glue.endpoint": hook.conn_config.get_service_endpoint_url("glue"),
    }
    return {key: value for key, value in properties.items() if value}
