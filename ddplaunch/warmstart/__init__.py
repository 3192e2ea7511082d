"""The warm start: import the libraries once, and fork the ranks. Start at scout.py."""
