# A demo, not a deployment: its secrets are public, and its ports are on loopback only.
name: swift-airflow

x-airflow: &airflow
  build:
    context: ..
    dockerfile: docker/Dockerfile
  user: "50000:0"
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: ["/tmp:mode=1777"]
  volumes: ["logs:/opt/airflow/logs"]
  env_file: airflow.env
  environment:
    AIRFLOW_HOME: /tmp/airflow
    AIRFLOW__CORE__DAGS_FOLDER: /opt/airflow/dags
    AIRFLOW__CORE__EXECUTOR: LocalExecutor
    AIRFLOW__CORE__FERNET_KEY: ""
    AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE: /tmp/passwords.json
    AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg2://airflow:airflow@postgres/airflow
    AIRFLOW__LOGGING__BASE_LOG_FOLDER: /opt/airflow/logs
    AIRFLOW__LOGGING__DAG_PROCESSOR_CHILD_PROCESS_LOG_DIRECTORY: /opt/airflow/logs/dag_processor
  depends_on:
    seed:
      condition: service_completed_successfully

services:
  postgres:
    image: postgres:16.15
    environment:
      POSTGRES_USER: airflow
      POSTGRES_PASSWORD: airflow
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, airflow]
      interval: 2s
      retries: 30

  s3:
    image: chrislusf/seaweedfs:4.18
    command: server -s3 -s3.config=/etc/s3.json -ip.bind=0.0.0.0 -volume.max=100 -master.volumeSizeLimitMB=1000 -master.telemetry=false
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["./s3.json:/etc/s3.json:ro", "s3:/data"]
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, "8333"]
      interval: 2s
      retries: 60

  mail:
    image: axllent/mailpit:v1.27.10
    ports: ["127.0.0.1:8025:8025"]

  seed:
    <<: *airflow
    command: [bash, -c, airflow db migrate && airflow dags reserialize && python /opt/swift/seed.py data hours history examples runs]
    depends_on:
      postgres:
        condition: service_healthy
      s3:
        condition: service_healthy
      mail:
        condition: service_started

  api-server:
    <<: *airflow
    command:
      - bash
      - -c
      - |
        echo '{"admin": "admin"}' > /tmp/passwords.json
        exec airflow api-server
    ports: ["127.0.0.1:8080:8080"]

  scheduler:
    <<: *airflow
    command: scheduler

  triggerer:
    <<: *airflow
    command: triggerer

  dag-processor:
    <<: *airflow
    command: dag-processor

volumes:
  logs:
  postgres:
  s3:
