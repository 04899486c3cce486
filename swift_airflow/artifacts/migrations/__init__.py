"""Convert documents of earlier format versions to the current one, in memory."""

from swift_airflow.artifacts.arrays import Fields
from swift_airflow.artifacts.migrations.format_1_results import migrate_format_1_result
from swift_airflow.artifacts.migrations.format_2 import rename_format_2_keys
from swift_airflow.artifacts.migrations.format_2_loss import migrate_format_2_loss


def migrate_fields(kind: str, version: int, fields: Fields) -> Fields:
    """Return a document's fields in the current format.

    References, batches and drift records also need their arrays converted, by `arrays`.
    """
    if version == 1:
        fields = migrate_format_1_result(kind, fields)
    if version <= 2:
        rename_format_2_keys(kind, fields)
        migrate_format_2_loss(kind, fields)
    return fields
