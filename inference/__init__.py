"""From a trained model to events and captions."""
