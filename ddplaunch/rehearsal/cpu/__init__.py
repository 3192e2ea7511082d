"""`--cpu`: a script that was written for GPUs runs on the CPU and gloo."""
