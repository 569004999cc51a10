"""Scores for predicted events and captions."""
