"""The metrics, each as its official tool computes it."""
