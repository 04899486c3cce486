# Build from the repository's root: docker build -f docker/Dockerfile .
ARG AIRFLOW_VERSION=3.4.1
FROM apache/airflow:${AIRFLOW_VERSION}-python3.14

USER root
# LightGBM needs OpenMP's runtime.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*

USER airflow
COPY --chown=airflow:root pyproject.toml README.md LICENSE /tmp/source/
COPY --chown=airflow:root swift_airflow /tmp/source/swift_airflow
# Pinning Airflow prevents pip from upgrading or downgrading it.
RUN pip install --no-cache-dir "apache-airflow==${AIRFLOW_VERSION}" "/tmp/source[lightgbm]" \
    && rm -rf /tmp/source

# Running the demo compiles the kernels. numba ignores a cache that is not writable, and the root
# filesystem can be read-only, so entrypoint.sh copies this cache to /tmp.
RUN NUMBA_CACHE_DIR=/home/airflow/kernels swift-airflow demo --out /tmp/demo \
    && chmod -R g+rX /home/airflow/kernels \
    && rm -rf /tmp/demo
ENV NUMBA_CACHE_DIR=/tmp/kernels

COPY --chown=airflow:root dags /opt/airflow/dags
COPY --chown=airflow:root docker/stack/seed.py docker/entrypoint.sh /opt/swift/
ENTRYPOINT ["/usr/bin/dumb-init", "--", "bash", "/opt/swift/entrypoint.sh"]
