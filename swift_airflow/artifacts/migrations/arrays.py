"""Decode the documents that hold arrays, from any format version."""

from swift_airflow.artifacts.arrays import Fields, pack_value, restore_arrays
from swift_airflow.artifacts.migrations import format_1_arrays, format_2_arrays
from swift_airflow.core.reference import Reference


def decode_reference(manifest: Fields, arrays: bytes) -> Reference:
    """Decode the content of manifest.json and arrays.bin."""
    if manifest["format_version"] == 1:
        return format_1_arrays.migrate_format_1_reference(manifest, arrays)
    if manifest["format_version"] == 2:
        return format_2_arrays.migrate_format_2_reference(manifest, arrays)
    return restore_arrays(Reference, manifest, arrays)


def migrate_batch(fields: Fields) -> Fields:
    """Return the fields of batch.json with its batch in the current format."""
    if fields["format_version"] == 1:
        return pack_value(fields | {"batch": format_1_arrays.migrate_format_1_batch(fields)})
    if fields["format_version"] == 2:
        return pack_value(fields | {"batch": format_2_arrays.migrate_format_2_batch(fields)})
    return fields


def migrate_record(result: Fields) -> Fields:
    """Return the record among the fields of result.json, in the current format."""
    if result["format_version"] == 2 and result["format"] == "drift-result":
        return format_2_arrays.migrate_format_2_record(result)
    record: Fields = result["record"]
    return record
