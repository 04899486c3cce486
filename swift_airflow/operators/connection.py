"""Access S3 through an Airflow connection."""

from functools import partial
from typing import TYPE_CHECKING

from swift_airflow.operators.catalogs import get_catalog_properties

if TYPE_CHECKING:
    from swift_airflow.storage.filesystem import FileSystem
    from swift_airflow.storage.s3_client import S3Connection


def build_filesystem(aws_conn_id: str | None, timeout: float | None = None) -> FileSystem:
    """Build a filesystem that resolves the connection on its first access to an S3 path.

    :param aws_conn_id: An AWS connection ID, or None for boto3's default credential chain.
    :param timeout: The connect and read timeout, in seconds. Setting it also disables retries.
    """
    from swift_airflow.storage.filesystem import FileSystem

    return FileSystem(partial(_create_s3_connection, aws_conn_id, timeout), get_catalog_properties)


def _create_s3_connection(aws_conn_id: str | None, timeout: float | None) -> S3Connection:
    from airflow.providers.amazon.aws.hooks.s3 import S3Hook

    from swift_airflow.storage.s3_client import (
        EXTRA_ARG_NAMES,
        S3Connection,
        build_client_config,
        merge_extra_args,
    )

    hook = S3Hook(aws_conn_id=aws_conn_id)
    config = build_client_config(hook.config, timeout)
    if timeout is not None:
        # The timeout must also apply to the STS request that assumes a role.
        hook = S3Hook(aws_conn_id=aws_conn_id, config=config)

    # `hook.get_conn()` would create a second session, and assume the role again.
    session = hook.get_session(hook.region_name)
    endpoint = hook.conn_config.get_service_endpoint_url("s3")
    client = session.client("s3", config=config, endpoint_url=endpoint, verify=hook.verify)

    service_config = hook.service_config
    extra_args = merge_extra_args(service_config.get("extra_args", {}))
    # An encryption header that is set beside `extra_args` instead of in it must not be ignored.
    outer_args = {name: service_config[name] for name in EXTRA_ARG_NAMES if name in service_config}
    if outer_args:
        extra_args = merge_extra_args(extra_args | outer_args)
    if service_config.get("requester_pays"):
        extra_args["RequestPayer"] = "requester"
    return S3Connection(client, extra_args)
