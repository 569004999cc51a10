"""Captions without training: change points find the events, and a vision-language model describes each."""
