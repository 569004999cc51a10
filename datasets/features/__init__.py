"""Reading and writing files of video features."""
