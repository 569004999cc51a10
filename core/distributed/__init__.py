"""Processes that work together: finding their ranks, talking, stopping, and noticing one that is stuck."""
