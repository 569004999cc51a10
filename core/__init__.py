"""What every other folder needs: errors, files, settings and types."""
