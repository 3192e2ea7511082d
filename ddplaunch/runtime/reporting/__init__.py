"""What the launcher writes: the ranks' output, its own warnings, the report and the notifications."""
