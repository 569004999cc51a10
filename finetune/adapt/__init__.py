"""Adapting the describer to a user's captions, with LoRA."""
