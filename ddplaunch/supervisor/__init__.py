"""The launcher's loop and its states. Never imports torch."""
