"""Several nodes: rendezvous, one verdict between them, and Slurm."""
