"""All that an ordinary job does about files. It never renames, replaces or deletes one on the script's behalf.

While the weights are finite, only a save is hooked (saves.py), and `torch.save` is made atomic (atomic.py). Once they
are not, guard.py stops the job before it harms a checkpoint, or leaves a copy. formats.py says what a checkpoint is.
"""
