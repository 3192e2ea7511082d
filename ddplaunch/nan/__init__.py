"""Losses and weights that are not finite: watch.py sees them in a rank, and policy.py decides if the job is lost."""
