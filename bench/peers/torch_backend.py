"""Collectives of f32 through a backend of torch.distributed, timed as timing.h does.

Usage, under a launcher: torch_backend.py BACKEND cpu|cuda [COLLECTIVE BYTES]...
Prints "collective bytes microseconds" on rank 0.
"""

import importlib
import os
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist


def main(backend: str, device: str, *cells: str) -> None:
    if backend != "gloo":
        importlib.import_module(backend)
    torch.set_num_threads(1)
    dist.init_process_group(backend)
    for collective, size in zip(cells[::2], map(int, cells[1::2]), strict=True):
        calls = max(1, min(int(os.environ.get("CALLS", "200")), (32 << 20) // size))
        microseconds = median_us(calls, device, prepare(collective, size // 4, device))
        if dist.get_rank() == 0:
            print(collective, size, f"{microseconds:.3f}", flush=True)
    dist.destroy_process_group()


def prepare(collective: str, count: int, device: str) -> Callable[[], object]:
    whole = torch.ones(count, device=device)
    other = torch.ones(count if collective == "all_to_all" else count // dist.get_world_size(), device=device)
    calls: dict[str, Callable[[], object]] = {
        "all_reduce": partial(dist.all_reduce, whole),
        "broadcast": partial(dist.broadcast, whole, 0),
        "all_gather": partial(dist.all_gather_into_tensor, whole, other),
        "reduce_scatter": partial(dist.reduce_scatter_tensor, other, whole),
        "all_to_all": partial(dist.all_to_all_single, other, whole),
    }
    return calls[collective]


def median_us(calls: int, device: str, call: Callable[[], object]) -> float:
    """The median of nine batches, each as long as on its slowest rank, after one that warms up."""
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    batches = []
    for _ in range(10):
        synchronize()
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        batches.append((time.perf_counter() - start) / calls * 1e6)
    slowest = torch.tensor(batches[1:], dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest.median())


if __name__ == "__main__":
    main(*sys.argv[1:])
