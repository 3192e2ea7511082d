"""Starts this node's ranks, hears their probes and gathers evidence about them. Start at local_ranks.py."""
