"""The keeper, the process tree, and the calls that only Linux has."""
