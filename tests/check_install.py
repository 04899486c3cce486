"""Install the project outside the checkout, from a wheel or a git URL, and smoke-test it.

`wheel` reuses this environment's dependencies, which is fast. `git` installs all of them.
"""

import json
import os
import site
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
USER_DAG = """
from pathlib import Path
from airflow.sdk import DAG
import swift_airflow
from swift_airflow.operators import *

home = Path(__file__).parents[1]
assert home in Path(swift_airflow.__file__).parents, swift_airflow.__file__
demo = home / "swift-demo"
with DAG("user_dag") as dag:
    fit = FitReferenceOperator(task_id="fit", model_path=f"{demo}/models/credit.json",
                               data_path=f"{demo}/reference_data", output_path=f"{home}/reference")
    batch = TransformBatchOperator(task_id="transform", reference_path=fit.output,
                                   data_path=str(min(demo.glob("data/*"))), output_path=f"{home}/b")
    ScoreDriftOperator(task_id="score", reference_path=fit.output, batch_path=batch.output,
                       output_path=f"{home}/result")
"""


def main(source):
    with tempfile.TemporaryDirectory(prefix="swift-install-") as directory:
        home = Path(directory).resolve()
        python = home / "env" / "bin" / "python"
        env = {key: value for key, value in os.environ.items() if not key.startswith("AIRFLOW")}
        env |= {
            "AIRFLOW_HOME": str(home),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "PYTHONPATH": "",
        }

        def run_command(*command):
            process = subprocess.run(command, cwd=home, env=env, capture_output=True, text=True)
            assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
            return process.stdout

        venv.create(home / "env", with_pip=True)
        if source == "git":
            run_command(python, "-m", "pip", "install", f"git+file://{CHECKOUT}")
        else:
            run_command(sys.executable, "-m", "build", "--outdir", home / "dist", CHECKOUT)
            run_command(python, "-m", "pip", "install", "--no-deps", *home.glob("dist/*.whl"))
            packages = next(home.glob("env/lib/*/site-packages"))
            (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

        run_command(python.with_name("swift-airflow"), "demo")
        last_result = max(home.glob("swift-demo/monitor/drift/dt=*/result.json"))
        assert "annual_income" in json.loads(last_result.read_text())["drifted_features"]
        (home / "dags").mkdir()
        (home / "dags" / "user_dag.py").write_text(USER_DAG)
        run_command(python, "-m", "airflow", "db", "migrate")
        run_command(python, "-m", "airflow", "dags", "test", "user_dag")
        assert json.loads((home / "result" / "result.json").read_text())["status"] == "ok"
        assert "credit" in (home / "result" / "report.html").read_text()
        assert "swift-airflow" in run_command(
            python, "-m", "airflow", "providers", "list", "-o", "plain"
        )
        assert "SWIFT report" in run_command(python, "-m", "airflow", "plugins", "-o", "json")
    print(f"The {source} install runs the demo and a DAG, and has its provider and plugin.")


if __name__ == "__main__":
    main(sys.argv[1])
