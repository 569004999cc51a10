"""UEDVC's fine-tuning: event detection and event captioning."""
