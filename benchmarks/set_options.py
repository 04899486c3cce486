"""The command-line options that select a benchmark's data sets."""

import argparse
from collections.abc import Callable, Sequence

from benchmarks.panel import EXTRA_SETS, FILE_SETS, HELD_OUT_SETS


def build_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sets", nargs="*", help="the names of the sets to run")
    parser.add_argument("--directory", help="run the six sets there, instead of the extra sets")
    parser.add_argument("--held-out", action="store_true", help="run the sets not tuned on")
    return parser


def select_sets(options: argparse.Namespace) -> Sequence[str]:
    """Return the names of the sets that the parsed options select."""
    if options.sets:
        return options.sets
    if options.held_out:
        return HELD_OUT_SETS
    return FILE_SETS if options.directory else EXTRA_SETS


def run_on_all_sets(main: Callable[[list[str]], None], panel_directory: str | None) -> None:
    """Run `main` on the sets in `panel_directory`, if any, the extra and the held-out sets."""
    if panel_directory:
        main(["--directory", panel_directory])
    main([])
    main(["--held-out"])
