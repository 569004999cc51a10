"""The place for hyper-parameter sweeps. It holds no code yet."""
