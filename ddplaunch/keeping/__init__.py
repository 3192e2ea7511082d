"""Keeps the checkpoints that a job replaces or removes until they are no longer needed, and puts them back if they are.

A rank keeps files (shelf.py) and notes that in its ledger (ledger.py). Once the ranks are gone, the supervisor reads
the ledgers, decides (plan.py) and acts (settle.py).
"""
