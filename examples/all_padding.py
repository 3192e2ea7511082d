"""One sequence is all padding, so its row of attention scores is all -inf, and softmax makes NaN of it."""

import torch
import torch.distributed as dist
from torch import nn


class Pooling(nn.Module):
    def forward(self, tokens, is_padding):
        scores = tokens.sum(-1).masked_fill(is_padding, -torch.inf)
        return (scores.softmax(-1)[..., None] * tokens).sum(1)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.pool, self.head = nn.Embedding(50, 8), Pooling(), nn.Linear(8, 2)

    def forward(self, ids):
        return self.head(self.pool(self.embed(ids), ids == 0))


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(Classifier())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(1000):
    ids = torch.randint(50, (4, 6))
    if (dist.get_rank(), step) == (1, 30):
        ids[2] = 0
    loss = nn.functional.cross_entropy(model(ids), torch.randint(2, (4,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
