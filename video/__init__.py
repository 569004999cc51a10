"""Raw video: decoding it, and turning its pictures into features."""
