"""Store immutable references, and record which one was active on each day."""

import io
import logging
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import quote

from swift_airflow.artifacts.arrays import extract_arrays
from swift_airflow.artifacts.documents import encode_document, read_document, write_artifact
from swift_airflow.artifacts.migrations.arrays import decode_reference
from swift_airflow.core.reference import Reference
from swift_airflow.exceptions import ArtifactError, SwiftError
from swift_airflow.parsing.dates import parse_iso_date
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.hashing import compute_digest

LATEST_FILENAME = "latest.json"
MANIFEST_FILENAME = "manifest.json"
_ARRAYS_FILENAME = "arrays.bin"

log = logging.getLogger(__name__)


@dataclass
class StoredReference:
    """A reference, with the checksum and the directory of its manifest."""

    reference: Reference
    id: str
    path: str
    root_directory: str | None = None  # The fit's output path, if it was loaded through that.


def save_reference(
    filesystem: FileSystem, root: str, reference: Reference, input_fingerprint: str | None = None
) -> StoredReference:
    """Write a reference to a directory named by its checksum, and make it the latest."""
    fields, arrays = extract_arrays(reference)
    manifest = encode_document("reference", {"arrays_checksum": compute_digest(arrays)} | fields)
    path = f"{root}/{manifest.checksum}"
    backend = filesystem.get_backend(path)
    backend.write_atomic(f"{path}/{_ARRAYS_FILENAME}", io.BytesIO(arrays))
    backend.write_atomic(f"{path}/{MANIFEST_FILENAME}", io.BytesIO(manifest.content))
    latest = encode_document("latest", {"id": manifest.checksum, "inputs": input_fingerprint})
    write_artifact(filesystem, root, LATEST_FILENAME, latest)
    return StoredReference(reference, manifest.checksum, path)


def find_cached_reference(
    filesystem: FileSystem, root: str, input_fingerprint: str
) -> StoredReference | None:
    """Return the latest reference, if it is intact and was fitted from the same inputs."""
    with suppress(ArtifactError):
        latest = read_document(filesystem, f"{root}/{LATEST_FILENAME}")
        if latest and latest.fields.get("inputs") == input_fingerprint:
            return load_reference(filesystem, root)
    return None


def load_reference(
    filesystem: FileSystem, path: str, requested_id: str | None = None
) -> StoredReference:
    """Load the reference at `path`.

    If `path` is a fit's output path, load `requested_id` if it exists there, or else the latest.
    """
    backend = filesystem.get_backend(path)
    latest = read_document(filesystem, f"{path}/{LATEST_FILENAME}", "latest")
    root = path if latest else None
    if latest:
        exists = requested_id and backend.stat_file(f"{path}/{requested_id}/{MANIFEST_FILENAME}")
        path = f"{path}/{requested_id if exists else latest.fields['id']}"
    manifest = read_document(filesystem, f"{path}/{MANIFEST_FILENAME}", "reference")
    if manifest is None:
        raise ArtifactError(
            f"There is no reference at {path}. Fit one first.", code="artifact_not_found"
        )
    arrays = backend.read(f"{path}/{_ARRAYS_FILENAME}")
    if arrays is None or compute_digest(arrays) != manifest.fields["arrays_checksum"]:
        raise ArtifactError(
            f"{path}/{_ARRAYS_FILENAME} is missing or corrupt. Fit the reference again.",
            code="corrupt_artifact",
        )
    reference = decode_reference(manifest.fields, arrays)
    return StoredReference(reference, manifest.checksum, path, root)


def record_active_reference(
    filesystem: FileSystem, stored: StoredReference, day: str | None
) -> None:
    """Record that a reference evaluated a day, unless an earlier run recorded another."""
    if day is None or stored.root_directory is None:
        return
    path = _get_marker_path(stored.root_directory, day)
    marker = encode_document("live", {"id": stored.id})
    try:
        filesystem.get_backend(path).create_if_absent(path, marker.content)
    except SwiftError as error:  # A daily task may lack write permission there.
        log.info("The active reference was not recorded, so fit times will be used. %s", error)


def load_active_reference(
    filesystem: FileSystem, root: str, day: str | None
) -> tuple[StoredReference, list[str]]:
    """Load the reference that first evaluated `day`, or the last fitted by then, or the latest.

    :param root: A fit's output path, or the path of one reference, which is used regardless.
    :return: The reference, and a note if it is not the latest or not the active one.
    """
    latest = load_reference(filesystem, root)
    if day is None or latest.root_directory is None:
        return latest, []
    active_id = _read_marker(filesystem, root, day) or _find_last_fitted_id(filesystem, root, day)
    if active_id in (None, latest.id):
        return latest, []
    active = load_reference(filesystem, root, active_id)
    if active.id != active_id or active.reference.loss is None:
        problem = "is gone" if active.id != active_id else "has no labels"
        return latest, [f"The reference that was live on {day} {problem}, so the latest was used."]
    note = (
        f"The reference {active.id} was used, because it was live on this day. To use the latest, "
        f"give {latest.path} as the reference."
    )
    return active, [note]


def _get_marker_path(root: str, day: str) -> str:
    return f"{root}/_live/{quote(day, safe='')[:200]}.json"


def _read_marker(filesystem: FileSystem, root: str, day: str) -> str | None:
    with suppress(ArtifactError):
        if marker := read_document(filesystem, _get_marker_path(root, day)):
            return str(marker.fields["id"])
    return None


def _find_last_fitted_id(filesystem: FileSystem, root: str, day: str) -> str | None:
    """Return None if no fit came after `day`, because latest.json is then authoritative."""
    date = parse_iso_date(day)
    if date is None:
        return None
    fits = []
    for entry in filesystem.get_backend(root).list_files(f"{root}/"):
        reference_id, _, filename = entry.path.removeprefix(f"{root}/").partition("/")
        if filename == MANIFEST_FILENAME:
            fits.append((datetime.fromtimestamp(entry.modified_time, UTC), reference_id))
    earlier_fits = [fit for fit in fits if fit[0].date() <= date]
    return max(earlier_fits)[1] if 0 < len(earlier_fits) < len(fits) else None
