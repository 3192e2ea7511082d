"""What the probe knows of torch.distributed's backends and flight recorders, most of it private to torch."""
