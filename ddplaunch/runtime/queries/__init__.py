"""Answers the commands that ask a running job: `ps`, `top`, `stacks`, `profile` and `stop`."""
