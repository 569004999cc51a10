"""Shared types and errors, and the one training loop."""
