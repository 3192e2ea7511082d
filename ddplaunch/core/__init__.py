"""The supervisor's state machine: events in, commands out. No I/O and no clock. Start at job.py."""
