"""Times a bf16 allreduce as CPU inference makes it: straight after a torch operator has written the tensor.

    torchrun --nproc-per-node 2 bench/torch_fresh.py allhands gloo deepspeed

Each rank is pinned to its share of the cores and runs that many torch threads. A contender is a backend's name, or
"deepspeed" for that package's shared-memory op, which needs AVX-512. The contenders take turns in each round. Rank 0
prints the median round in µs a call, with the writing included; "alone" is the writing by itself.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
CORES = sorted(os.sched_getaffinity(0))
SHARE = max(1, len(CORES) // SIZE)
# OpenMP reads both when torch loads it.
os.sched_setaffinity(0, CORES[RANK * SHARE % len(CORES) :][:SHARE])
os.environ |= {"OMP_NUM_THREADS": str(SHARE), "LOCAL_SIZE": str(SIZE), "DS_ACCELERATOR": "cpu"}

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

AllReduce = Callable[[torch.Tensor], object]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contenders", nargs="+")
    parser.add_argument("--sizes", type=int, nargs="+", default=[8 << 10, 64 << 10, 1 << 20, 16 << 20], help="in bytes")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    contenders = {"alone": torch.numel} | {name: contender(name) for name in arguments.contenders}
    for size_bytes in arguments.sizes:
        tensor = torch.empty(size_bytes // 2, dtype=torch.bfloat16)
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(arguments.rounds):
            for name, all_reduce in contenders.items():
                times[name].append(time_us(all_reduce, tensor))
                if not (tensor == (1 if name == "alone" else SIZE)).all():
                    raise SystemExit(f"{name} gave a wrong sum")
        if RANK == 0:
            cells = (f"{name} {statistics.median(rounds):.1f}" for name, rounds in times.items())
            print(f"{SIZE} ranks x {SHARE} threads, {size_bytes} B:", ", ".join(cells), flush=True)
    dist.destroy_process_group()


def contender(name: str) -> AllReduce:
    if name == "deepspeed":
        from deepspeed.ops.op_builder.cpu.comm import ShareMemCommBuilder

        ShareMemCommBuilder().load(verbose=False).initialize(SIZE, RANK)
        op: AllReduce = torch.ops.deepspeed.inference_all_reduce_
        return op
    group = dist.new_group(backend=name)
    assert isinstance(group, dist.ProcessGroup)
    return lambda tensor: dist.all_reduce(tensor, group=group)


def time_us(all_reduce: AllReduce, tensor: torch.Tensor) -> float:
    calls = max(4, min(200, (32 << 20) // tensor.nbytes))
    dist.barrier()
    # An untimed call brings the ranks together more closely than Gloo's barrier does.
    all_reduce(tensor.fill_(1))
    start = time.perf_counter()
    for _ in range(calls):
        all_reduce(tensor.fill_(1))
    return (time.perf_counter() - start) / calls * 1e6


if __name__ == "__main__":
    main()
