"""The templates of Slurm jobs."""
