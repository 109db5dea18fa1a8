"""Trains with DistributedDataParallel while ranks are killed and new ones take their places.

    allhands run --ranks 3 --restarts 2 -- python examples/elastic.py

Each step's batch is shared out among the ranks that there are, so the loss is that of an undisturbed run.
"""

import os
import signal
import time

import torch
import torch.distributed as dist
from torch import nn

import allhands
import allhands.torch

RANKS = 3
STEPS = 120
MUSTER_STEPS = 40
"""At each multiple of this step, training waits until it has all its ranks again."""
BATCH_SIZE = 96


class Training:
    """What every rank holds a copy of."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).double()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)
        self.step = 0

    def take_step(self, model: nn.Module, rank: int, size: int) -> None:
        inputs, targets = (tensor[rank::size] for tensor in batch(self.step))
        self.optimizer.zero_grad()
        # DDP divides by the number of ranks.
        ((model(inputs) - targets).square().sum() * size / BATCH_SIZE).backward()
        self.optimizer.step()
        self.step += 1

    def catch_up(self) -> None:
        """Takes the state of the rank that got furthest. A step that met a death may have ended on some ranks only."""
        steps = [0] * dist.get_world_size()
        dist.all_gather_object(steps, self.step)
        state = [self.model.state_dict(), self.optimizer.state_dict()]
        dist.broadcast_object_list(state, steps.index(max(steps)))
        self.model.load_state_dict(state[0])
        self.optimizer.load_state_dict(state[1])
        self.step = max(steps)

    def loss(self) -> float:
        inputs, targets = batch(STEPS)
        return float((self.model(inputs).detach() - targets).square().mean())


def batch(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(BATCH_SIZE, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
    return inputs, inputs[:, :1] * inputs[:, 1:2]


def train(job: allhands.Elastic, training: Training, last_step: int | None) -> bool:
    """Trains until the members change, and says whether the end came first."""
    allhands.torch.init_process_group(job.group)
    training.catch_up()
    model = nn.parallel.DistributedDataParallel(training.model)
    while training.step < STEPS:
        if training.step == last_step:
            os.kill(os.getpid(), signal.SIGKILL)
        elif job.group.size < RANKS and training.step % MUSTER_STEPS == 0:
            time.sleep(0.05)
        else:
            training.take_step(model, job.group.rank, job.group.size)
        if job.admit():
            return False
    # No rank leaves while another may still need its state.
    dist.barrier()
    return True


def main() -> None:
    job, training = allhands.Elastic.from_env(), Training()
    last_step = {0: 25, 1: 60}.get(job.group.rank) if job.epoch == 0 else None
    while True:
        try:
            if train(job, training, last_step):
                break
        # An error in DDP's backward pass comes through torch's C++, and so has lost its class.
        except RuntimeError as error:
            if not job.has_failed():
                raise
            print(str(error).splitlines()[0])
            job.recover()

    undisturbed = Training()
    while undisturbed.step < STEPS:
        undisturbed.take_step(undisturbed.model, 0, 1)
    print(f"step {training.step}: loss {training.loss():.6f}, undisturbed {undisturbed.loss():.6f}")


if __name__ == "__main__":
    main()
