"""Provide the operators that transform a partition, in one task or in shards."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from airflow.sdk import Context, TaskGroup, XComArg

from swift_airflow.exceptions import InputError
from swift_airflow.operators.base import SwiftOperator, to_list
from swift_airflow.operators.score import ScoreDriftOperator

if TYPE_CHECKING:
    from swift_airflow.workflows.workspace import Workspace


class TransformBatchOperator(SwiftOperator):
    """Transforms a partition into a batch of bucket counts, and returns the batch's path.

    :param reference_path: The path that a fit returned, or that fit's `output_path`.
    :param data_path: The partition: a file, a directory, a glob or a table partition.
    :param output_path: The directory for this batch.
    :param write_rows: Whether to also write the transformed rows to rows.parquet. Scoring does
        not read them.
    :param keep_columns: Columns to copy to rows.parquet, such as an ID.
    """

    template_fields: Sequence[str] = (
        "reference_path", "data_path", "output_path", "keep_columns", "aws_conn_id",
    )  # fmt: skip
    input_fields = ("reference_path", "data_path")

    def __init__(
        self,
        *,
        reference_path: str | XComArg,
        data_path: str,
        output_path: str,
        write_rows: bool = True,
        keep_columns: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.reference_path = cast(str, reference_path)  # Airflow resolves an XComArg.
        self.data_path = data_path
        self.output_path = output_path
        self.write_rows = write_rows
        self.keep_columns = keep_columns

    def run_workflow(self, workspace: Workspace, context: Context) -> str:
        from swift_airflow.workflows.transform import transform_partition

        paths = self.reference_path, self.data_path, self.output_path
        return transform_partition(workspace, *paths, self.write_rows, to_list(self.keep_columns))


class PlanShardsOperator(SwiftOperator):
    """Splits a partition into shards, and returns their paths. The file list stays out of XCom.

    :param reference_path: The path that a fit returned, or that fit's `output_path`.
    :param data_path: The partition: a file, a directory, a glob or a table partition.
    :param output_path: The directory for the plan and the shards.
    :param shards: The number of shards. Defaults to one per GB of files.
    """

    template_fields: Sequence[str] = (
        "reference_path", "data_path", "output_path", "shards", "aws_conn_id",
    )  # fmt: skip
    input_fields = ("reference_path", "data_path")

    def __init__(
        self,
        *,
        reference_path: str | XComArg,
        data_path: str,
        output_path: str,
        shards: int | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.reference_path = cast(str, reference_path)  # Airflow resolves an XComArg.
        self.data_path = data_path
        self.output_path = output_path
        self.shards = shards

    def run_workflow(self, workspace: Workspace, context: Context) -> list[str]:
        from swift_airflow.workflows.transform import plan_shards

        if self.shards is not None and not str(self.shards).isdecimal():
            message = f"shards must be a positive integer; got {self.shards!r}."
            raise InputError(message, code="invalid_argument")
        shard_count = None if self.shards is None else int(self.shards)
        return plan_shards(
            workspace, self.reference_path, self.data_path, self.output_path, shard_count
        )


class TransformShardOperator(SwiftOperator):
    """Transforms one shard of a plan, and returns its path.

    :param shard_path: One of the paths that `PlanShardsOperator` returned.
    :param write_rows: Whether to also write the transformed rows to rows.parquet. Scoring does
        not read them.
    :param keep_columns: Columns to copy to rows.parquet, such as an ID.
    """

    template_fields: Sequence[str] = ("shard_path", "keep_columns", "aws_conn_id")
    output_field = "shard_path"

    def __init__(
        self,
        *,
        shard_path: str,
        write_rows: bool = True,
        keep_columns: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.shard_path = shard_path
        self.write_rows = write_rows
        self.keep_columns = keep_columns

    def run_workflow(self, workspace: Workspace, context: Context) -> str:
        from swift_airflow.workflows.transform import transform_shard

        return transform_shard(
            workspace, self.shard_path, self.write_rows, to_list(self.keep_columns)
        )


def sharded_drift_group(
    group_id: str,
    *,
    reference_path: str | XComArg,
    data_path: str,
    batch_path: str,
    output_path: str,
    shards: int | str | None = None,
    write_rows: bool = True,
    keep_columns: Sequence[str] = (),
    aws_conn_id: str | None = "aws_default",
    default_args: dict[str, Any] | None = None,
    **score_arguments: Any,
) -> TaskGroup:
    """Build a task group of `plan`, `transform` (mapped over the shards) and `score`.

    :param group_id: The task group's ID.
    :param reference_path: The path that a fit returned, or that fit's `output_path`.
    :param data_path: The partition: a file, a directory, a glob or a table partition.
    :param batch_path: The directory for the plan and the shards.
    :param output_path: The directory for this day's result and report.
    :param shards: The number of shards. Defaults to one per GB of files.
    :param write_rows: Whether every shard also writes its transformed rows to rows.parquet.
    :param keep_columns: Columns to copy to rows.parquet, such as an ID.
    :param aws_conn_id: The ID of the AWS connection for S3 paths.
    :param default_args: Default arguments for all three tasks.
    :param score_arguments: Passed to `ScoreDriftOperator`.
    """
    defaults: Any = default_args or {}
    with TaskGroup(group_id, default_args=defaults) as group:
        plan = PlanShardsOperator(
            task_id="plan",
            reference_path=reference_path,
            data_path=data_path,
            output_path=batch_path,
            shards=shards,
            aws_conn_id=aws_conn_id,
        )
        transform = TransformShardOperator.partial(
            task_id="transform",
            write_rows=write_rows,
            keep_columns=keep_columns,
            aws_conn_id=aws_conn_id,
        ).expand(shard_path=plan.output)
        transform >> ScoreDriftOperator(
            task_id="score",
            reference_path=reference_path,
            batch_path=batch_path,
            output_path=output_path,
            aws_conn_id=aws_conn_id,
            **score_arguments,
        )
    return group
