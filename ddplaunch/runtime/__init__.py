"""The loop, and the adapters between the core and the world. Never imports torch. Start at supervisor.py."""
