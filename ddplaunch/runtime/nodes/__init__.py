"""The supervisor's side of a job on several nodes, and of Slurm's requeue."""
