"""The small problem that the clients train on, and how they report their losses."""

import json

import torch


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))


def optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=0.03)


def batches():
    inputs = torch.randn(512, 8, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True)), 16)


def own_batches(rank):
    """One rank's share of two."""
    return list(batches())[rank::2]


def report(name, losses, rank=None):
    if (torch.distributed.get_rank() if rank is None else rank) == 0:
        print(f"\nlosses of {name}: {json.dumps(losses)}", flush=True)
