"""The records that cross between processes, and their JSON. Standard library only."""
