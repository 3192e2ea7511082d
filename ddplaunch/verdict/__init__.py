"""Pure functions from what the ranks showed to a verdict and hints. No I/O, no clock."""
