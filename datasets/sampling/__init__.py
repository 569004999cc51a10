"""From shards to a training step's examples: mixing sources, and the order of samples."""
