from swift_airflow.cli import main

main()
