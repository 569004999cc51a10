"""What is said in videos: reading transcripts, laying them on the frames, and using them as captions."""
