"""ddp.py, behind the imports of a real training script."""

# ruff: noqa: F401, I001
import datasets
import pandas
import torch
from transformers import Trainer

import ddp
