"""Run Airflow on loopback, with the example DAGs and several weeks of demo results."""

import argparse
import signal
import tempfile
import webbrowser
from contextlib import suppress
from pathlib import Path

from stack.instance import AirflowInstance
from stack.seed import CREDIT_DAG
from stack.servers import Servers, wait_until
from swift_airflow.demo.dataset import SEASONAL_DRIFT_DESCRIPTION, DemoDay


def start_live_instance(airflow: AirflowInstance, *seed_steps: str) -> tuple[list[DemoDay], str]:
    """Start Airflow, wait for yesterday's run, and return the demo days and the run's API path."""
    days = airflow.set_up("history", *seed_steps)
    airflow.start_services()
    run = wait_until(lambda: airflow.find_scheduled_run(CREDIT_DAG), "yesterday's run", 300)
    wait_until(lambda: airflow.get_final_state(run), "yesterday's run to end", 600)
    return days, run


def queue_more_runs(airflow: AirflowInstance) -> None:
    """Seed the hourly data and queue the last week. A failure must not stop the servers."""
    try:
        airflow.run_python("-m", "stack.seed", "hours", "runs")
    except RuntimeError as error:
        print(f"The last week's runs were not all queued; Airflow stays up. {error}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, help="The UI's port. Defaults to a free port.")
    port = parser.parse_args().port
    Path(".stack").mkdir(exist_ok=True)
    directory = tempfile.mkdtemp(prefix="ui-", dir=".stack")
    with suppress(KeyboardInterrupt), Servers(directory) as servers:
        print("Seeding S3 and starting Airflow. This takes a minute or two.", flush=True)
        airflow = AirflowInstance(servers, servers.start_moto(), port)
        days, run = start_live_instance(airflow, "examples")
        links = airflow.call_api("GET", f"{run}/taskInstances/score/links")["extra_links"]
        print(f"\nInjected changes:\n  all month   {SEASONAL_DRIFT_DESCRIPTION}")
        for day in days:
            if day.fault:
                print(f"  {day.name}  {day.fault}")
        print(f"\nLog in as admin with {airflow.password}")
        print(f"The failed day's report: {links['SWIFT report']}")
        print(f"All models:              {airflow.url}/plugin/swift-models")
        print(f"Emails:                  {servers.directory / 'mail' / 'new'}")
        print("The rest of last week runs next. Ctrl-C stops everything.", flush=True)
        webbrowser.open(links["SWIFT report"])
        # Queue these runs last, so that they do not delay yesterday's run.
        queue_more_runs(airflow)
        signal.pause()


if __name__ == "__main__":
    main()
