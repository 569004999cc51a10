"""The MLflow store, and the addresses and checksums that identify the models in it."""
