"""The one training loop, with its DeepSpeed engine, checkpoints and tracking."""
