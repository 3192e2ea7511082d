"""Visible devices, NCCL knobs and the doctor."""
