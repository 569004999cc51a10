"""WebDataset shards: their format, and reading and writing them on disk or at a URL."""
