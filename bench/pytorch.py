"""Times allhands beside Gloo through torch.distributed: an f32 allreduce at several sizes, and a step of DDP.

    python bench/pytorch.py [--ranks 2 4 8] [--devices cpu cuda]

Both backends are timed in the same processes, one after the other at each size. It prints a Markdown table.
"""

import argparse
import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo  # DDP would import it in every rank.
import torch.distributed as dist
from peers.torch_backend import median_us
from torch import nn

import allhands  # noqa: F401

BACKENDS = "gloo", "allhands"
SIZES = {"8 B": 8, "1 KiB": 1 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20, "128 MiB": 128 << 20}
# Six square layers of this width have 25.2 million parameters.
WIDTH = 2048


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2])
    parser.add_argument("--devices", nargs="+", choices=["cpu", "cuda"], default=["cpu"])
    parser.add_argument("--calls", type=int, default=200, help="the most calls in a batch")
    arguments = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)

    print("| device | ranks | what | Gloo, µs | allhands, µs | ratio |\n|---|--:|---|--:|--:|--:|", flush=True)
    for device in arguments.devices:
        for size in arguments.ranks:
            with tempfile.TemporaryDirectory() as directory:
                job = size, f"file://{directory}/store", device, arguments.calls
                torch.multiprocessing.start_processes(measure, job, size, start_method="fork")


def measure(rank: int, size: int, store: str, device: str, most_calls: int) -> None:
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("allhands", store, rank=rank, world_size=size)
    groups = [dist.new_group(backend=backend) for backend in BACKENDS]

    def report(what: str, gloo_us: float, our_us: float) -> None:
        if rank == 0:
            print(
                f"| {device} | {size} | {what} | {gloo_us:,.1f} | {our_us:,.1f} | {gloo_us / our_us:.1f} |", flush=True
            )

    for name, length in SIZES.items():
        data = torch.zeros(length // 4, device=device)
        calls = max(1, min(most_calls, (32 << 20) // length))
        report(name, *(median_us(calls, device, functools.partial(dist.all_reduce, data, group=g)) for g in groups))
    report("DDP step", *(median_us(1, device, ddp_step(group, device)) for group in groups))
    dist.destroy_process_group()


def ddp_step(group: Any, device: str, hook: Callable[..., Any] | None = None) -> Callable[[], None]:
    """Forward, backward and SGD, on 16 samples a rank."""
    layers = (layer for _ in range(6) for layer in (nn.Linear(WIDTH, WIDTH, device=device), nn.ReLU()))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), process_group=group)
    if hook:
        model.register_comm_hook(group, hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs = torch.randn(16, WIDTH, device=device)

    def step() -> None:
        optimizer.zero_grad(set_to_none=False)
        model(inputs).square().mean().backward()
        optimizer.step()

    step()  # After its first step DDP arranges its buckets anew.
    return step


if __name__ == "__main__":
    main()
