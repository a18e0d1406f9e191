"""Every private torch name that the project uses, and nothing else."""
