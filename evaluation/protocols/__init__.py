"""How each benchmark pairs predictions with references, and applies the metrics to the pairs."""
