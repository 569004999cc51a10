"""The MLflow model registry: registering a model, and packaging it to be served."""
