"""The place for training without timestamps. It holds no code yet."""
