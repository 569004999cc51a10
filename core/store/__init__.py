"""The MLflow store, and the addresses and checksums by which it knows models."""
