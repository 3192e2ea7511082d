"""Property tests take `given` from here, so that every run tries the same examples."""

from hypothesis import given, settings

__all__ = ["given"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")
