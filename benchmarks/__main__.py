"""Run the named benchmark sections, or all of them. `speed` selects those that measure time."""

import argparse
import importlib
import importlib.metadata
import inspect
import platform
import tempfile
import time
from pathlib import Path

from benchmarks.workloads import REPOSITORY_ROOT, Workloads, compile_bytecode

# The functions of each section. They are imported lazily, so a section needs only its own peers.
SPEED_SECTIONS = {
    "fit": ["fitting.measure_standard_fit", "fitting.measure_wide_fit", "processes.measure_fit"],
    "growth": ["fitting.measure_scaling"],
    "shapes": ["model_shapes.measure_model_shapes"],
    "pipelines": ["pipelines.measure_pipeline"],
    "drift": ["in_memory.measure_drift"],
    "loss": ["in_memory.measure_loss", "processes.measure_deep_forest_memory"],
    "disk": ["processes.measure_large_day"],
    "segments": ["processes.measure_segments"],
    "delta": ["processes.measure_delta"],
    "formats": ["processes.measure_formats"],
    "small": ["processes.measure_small_day"],
    "s3": ["s3.measure_large_day"],
    "history": ["s3.measure_history"],
    "join": ["peer_processes.measure_label_join"],
    "backtest": ["peer_processes.measure_backtest"],
    "model-list": ["model_list.measure_model_list"],
}
SECTIONS = SPEED_SECTIONS | {
    "alerts": ["alerts.measure_all_setups"],
    "peer-alerts": ["alerts.measure_peers"],
    "forward": ["forward.measure_all_sets"],
    "subtle": ["subtle.measure_all_sets"],
    "affected-rows": ["affected_rows.measure_all_sets"],
    "lifecycle": ["lifecycle.measure_retrains", "lifecycle.measure_hours"],
    "peer-forward": ["forward.measure_peer"],
    "forward-loss": ["forward_loss.measure_all_sets"],
}


def run_section(name: str, available_arguments: dict[str, object]) -> None:
    """Call each function of a section, with the arguments that its signature names."""
    print(f"\n{name}", flush=True)
    start = time.perf_counter()
    for path in SECTIONS[name]:
        module_name, _, function_name = path.partition(".")
        function = getattr(importlib.import_module(f"benchmarks.{module_name}"), function_name)
        parameters = inspect.signature(function).parameters
        function(**{parameter: available_arguments[parameter] for parameter in parameters})
    print(f"({name} took {time.perf_counter() - start:.0f} s)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(["speed", *SECTIONS]))
    parser.add_argument("--directory", help="the directory of the sets in benchmarks/panel.py")
    parser.add_argument("--keep", type=Path, help="keep the generated files here, for reuse")
    options = parser.parse_args()
    names: list[str] = []
    for name in options.sections or SECTIONS:
        names += list(SPEED_SECTIONS) if name == "speed" else [name]
    if unknown_names := set(names) - set(SECTIONS):
        parser.error(f"Unknown sections: {sorted(unknown_names)}.")

    # The peers' speed depends on these. XGBoost 3.2 takes six times as long for SHAP as 3.5.
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("xgboost", "pyarrow")]
    print(f"Python {platform.python_version()}", *versions, sep=", ")
    compile_bytecode(REPOSITORY_ROOT)
    with tempfile.TemporaryDirectory(prefix="swift-benchmarks-") as temporary_directory:
        workloads = Workloads((options.keep or Path(temporary_directory)).resolve())
        workloads.directory.mkdir(parents=True, exist_ok=True)
        for name in names:
            run_section(name, {"workloads": workloads, "panel_directory": options.directory})


if __name__ == "__main__":
    main()
