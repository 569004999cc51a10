"""The presets, a YAML file each."""
