"""All that an ordinary job does about files. Harm is prevented, and never undone.

While weights are finite, only saves are hooked (saves.py), and `torch.save` is made atomic (atomic.py). Once they are
non-finite, guard.py stops the job before it harms a checkpoint, or leaves a copy. aftermath.py runs in the supervisor.
"""
