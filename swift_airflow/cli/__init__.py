"""The command line. It exits with 0 for "ok", 3 for other verdicts, and 2 for bad input."""

import gc
import os
import sys

import click

from swift_airflow.cli import (  # noqa: F401 - They add their commands to `app`.
    actions,
    compare,
    coverage,
    rows,
)
from swift_airflow.cli.commands import app
from swift_airflow.exceptions import InputError, SwiftError

_MAX_ERROR_LENGTH = 2000


def main() -> None:
    """Run a command, and convert its errors to one line and an exit status."""
    # A short run would spend a fifth of its time in garbage collection of imported objects.
    gc.set_threshold(1_000_000)
    # The workflows have their own threads, with which OpenBLAS's would compete.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        app()
    except SwiftError as error:
        from swift_airflow.report.formatting import sanitize_text

        message = sanitize_text(str(error), _MAX_ERROR_LENGTH)
        click.echo(f"Error: {message} [{error.code}]", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        gc.freeze()  # Skips the collection at exit.
