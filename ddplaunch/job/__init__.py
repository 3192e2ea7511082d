"""What a job is: its spec, and each rank's command and environment."""
