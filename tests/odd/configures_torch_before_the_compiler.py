"""Seeds torch, changes its defaults and its logging, and only then reaches into a submodule of torch._dynamo."""

# ranks: 1
# ruff: noqa: E402
import logging.config
import sys

import torch

torch.manual_seed(3)
torch.set_default_dtype(torch.float64)
logging.config.dictConfig({"version": 1})

import torch._dynamo.config
from torch._dynamo.utils import counters

torch._dynamo.config.suppress_errors = True
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(2)).sum().backward()
optimizer.step()
sys.stdout.write(
    f"{model.weight.dtype} {model.bias.item():.4f} {len(counters)} {torch._dynamo.config.suppress_errors}\n"
)
