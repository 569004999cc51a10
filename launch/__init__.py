"""The command line, the presets, and the scripts that DeepSpeed launches."""
