#!/usr/bin/env bash
set -e
mkdir -p "$NUMBA_CACHE_DIR"
cp -R /home/airflow/kernels/. "$NUMBA_CACHE_DIR"
exec /entrypoint "$@"
