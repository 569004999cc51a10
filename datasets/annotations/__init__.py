"""Reading annotations and predictions from the files that people have."""
