"""Writing captions a token at a time, with any network."""
