"""Takes the ranks over from another launcher: `ddplaunch accelerate launch train.py`. Start at `front.py`."""
