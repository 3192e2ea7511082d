"""Watches what a stop waits for: saves that are being written, and processes that the script has left behind."""
