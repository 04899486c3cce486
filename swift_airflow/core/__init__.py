"""The numerical method. It does not depend on Airflow, on storage or on a model library."""
