"""Whether a restarted job resumes."""
