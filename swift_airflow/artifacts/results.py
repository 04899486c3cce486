"""Write and read the files of a result directory: result, scores, report and acceptances."""

import io
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import IO

import msgspec
import pyarrow.parquet as pq

from swift_airflow.artifacts.arrays import Fields, pack_value
from swift_airflow.artifacts.documents import (
    CHECKSUM_HEADER_BYTES,
    CHECKSUM_PATTERN,
    Document,
    encode_document,
    format_checksum,
    read_document,
    validate_overwrite,
    write_artifact,
)
from swift_airflow.core.history import AcceptedChanges
from swift_airflow.exceptions import InputError
from swift_airflow.results.base import DailyResultData, ResultData
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.paths import is_under_root, normalize_path, resolve_symlinks

RESULT_FILENAME = "result.json"
SCORES_FILENAME = "scores.parquet"
REPORT_FILENAME = "report.html"
ACCEPTED_FILENAME = "accepted.json"
# Holds each run's result and report, which a rerun keeps. Query engines skip the underscore.
RUNS_DIRECTORY = "_runs"
_MAX_REPORT_BYTES = 32 << 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Acceptance:
    """An entry of format 2's accepted.json.

    :param timestamp: In ISO format, in UTC.
    """

    accepted: AcceptedChanges
    user: str
    timestamp: str


def encode_result(result: ResultData) -> Document:
    """Encode the content of result.json."""
    record = {"record": pack_value(result.record)} if result.record else {}
    return encode_document(result.kind, result.to_dict() | record)


def decode_result[T: DailyResultData](fields: Fields, result_type: type[T]) -> T:
    """Build a result, without its record, from the fields of result.json."""
    return msgspec.convert(fields | {"record": None}, result_type)


def write_result[T: ResultData](
    filesystem: FileSystem,
    result: T,
    render_report: Callable[[T], str],
    directory: str,
) -> T:
    """Write a result's files, and return the result with its `report_path`."""
    # A run is named by its checksum, so that a rerun with the same result writes the same bytes.
    run_directory = f"{directory}/{RUNS_DIRECTORY}/{encode_result(result).checksum}"
    written = replace(result, report_path=f"{run_directory}/{REPORT_FILENAME}")
    try:
        page = render_report(written)
    except Exception as error:  # A rendering error must not suppress the alert.
        log.exception("The report could not be rendered.")
        note = f"The report could not be drawn: {type(error).__name__}."
        written = replace(result, notes=[*result.notes, note])
        page = None
    document = encode_result(written)
    scores = {SCORES_FILENAME: _build_scores_file(written, document.checksum)}
    report = None if page is None else build_report_file(page, document.checksum)
    validate_overwrite(filesystem, directory, [RESULT_FILENAME, SCORES_FILENAME, REPORT_FILENAME])
    backend = filesystem.get_backend(directory)
    if report:
        backend.write_atomic(f"{run_directory}/{REPORT_FILENAME}", report)
    backend.write_atomic(f"{run_directory}/{RESULT_FILENAME}", io.BytesIO(document.content))
    companions = {**scores, REPORT_FILENAME: report}
    write_artifact(filesystem, directory, RESULT_FILENAME, document, companions)
    return written


def write_result_copy(filesystem: FileSystem, result: ResultData, directory: str) -> None:
    """Write the files of a result that `write_result` returned, except its report."""
    document = encode_result(result)
    scores = {SCORES_FILENAME: _build_scores_file(result, document.checksum)}
    write_artifact(filesystem, directory, RESULT_FILENAME, document, scores)


def build_report_file(page: str, checksum: str) -> IO[bytes]:
    """Return the page as a file, with the checksum in a comment after its doctype."""
    doctype, _, body = page.partition("\n")
    return io.BytesIO(f"{doctype}\n<!-- {format_checksum(checksum)} -->\n{body}".encode())


def read_report(filesystem: FileSystem, path: str, root: str) -> bytes | None:
    """Read a report that this package wrote under `root`, or return None if it does not exist."""
    path = resolve_symlinks(normalize_path(path))
    if is_under_root(path, root) and path.endswith(f"/{REPORT_FILENAME}"):
        content = filesystem.get_backend(path).read(path, slice(_MAX_REPORT_BYTES))
        if content is None or CHECKSUM_PATTERN.search(content[:CHECKSUM_HEADER_BYTES]):
            return content
    raise InputError("The path is not that of a report under the root.", code="not_a_report")


def read_acceptances(filesystem: FileSystem, directory: str) -> list[Acceptance]:
    """Read the accepted.json that format 2 keeps beside a result."""
    document = read_document(filesystem, f"{directory}/{ACCEPTED_FILENAME}")
    return msgspec.convert(document.fields["acceptances"], list[Acceptance]) if document else []


def _build_scores_file(result: ResultData, checksum: str) -> IO[bytes]:
    table = result.to_table()
    file = io.BytesIO()
    with pq.ParquetWriter(file, table.schema) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"stamp": format_checksum(checksum)})
    return file
