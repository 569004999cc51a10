"""Dense video captioning: find the events in an untrimmed video, and describe each."""
