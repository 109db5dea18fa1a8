#!/usr/bin/env python3
"""Runs one PyTorch program through outages and loss on pretend hosts, with Gloo and with allhands.

Gloo is the control: a case that it does not finish shows nothing, and fails the check too. This needs root, iproute2,
nftables, torch and the allhands package.
"""

import argparse
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

NETLAB = Path(__file__).resolve().parent.parent / "bench" / "netlab"
BACKENDS = ["gloo", "allhands"]
# Whatever takes this long has hung. Gloo may stay idle after a heal for as long as the outage lasted.
DEADLINE_SECONDS = 900


def checked_all_reduce(count: int) -> None:
    import torch
    import torch.distributed as dist

    size = dist.get_world_size()
    values = torch.full((count,), dist.get_rank() + 1, dtype=torch.int32)
    dist.all_reduce(values)
    assert bool((values == size * (size + 1) // 2).all()), "a wrong sum"


def outage(seconds: float, is_idle: bool) -> None:
    """The last host pulls its cable, while the job is idle or in mid-transfer."""
    import torch
    import torch.distributed as dist

    healed = threading.Event()

    def unplug() -> None:
        time.sleep(1)
        subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
        time.sleep(seconds)
        subprocess.run(["ip", "link", "set", "eth0", "up"], check=True)
        healed.set()

    is_victim = dist.get_rank() == dist.get_world_size() - 1
    if is_victim:
        threading.Thread(target=unplug).start()
    if is_idle:
        time.sleep(seconds + 2)
    has_healed = torch.zeros(1)
    while not has_healed:
        checked_all_reduce(1 << 20)
        has_healed += healed.is_set()
        dist.all_reduce(has_healed)


def loss() -> None:
    """Every host drops 5% of the packets that reach it, and the job makes a call every 20 s for five minutes."""
    rule = "iifname eth0 numgen random mod 100 < 5 drop"
    table = f"table ip loss {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}"
    subprocess.run(["nft", table], check=True)
    for _ in range(15):
        time.sleep(20)
        checked_all_reduce(1)
    subprocess.run(["nft", "flush ruleset"], check=True)


CASES: dict[str, tuple[int, Callable[[], None]]] = {
    **{
        f"{kind}-{seconds}s": (4, partial(outage, seconds, is_idle=kind == "idle"))
        for kind in ["idle", "busy"]
        for seconds in [5, 10, 30]
    },
    "loss": (24, loss),
}
"""Each case's number of hosts, and what its ranks do."""


def run_rank(case: str, backend: str) -> None:
    import torch.distributed as dist

    if backend == "allhands":
        import allhands  # noqa: F401
    dist.init_process_group(backend)
    checked_all_reduce(1)
    CASES[case][1]()
    dist.barrier()
    dist.destroy_process_group()


def run_job(case: str, backend: str) -> bool:
    command = [str(NETLAB), str(CASES[case][0]), "1gbit", sys.executable, __file__, case, "--as-rank-of", backend]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    environment.pop("ALLHANDS_REPLACE_GLOO", None)
    try:
        has_finished = subprocess.run(command, env=environment, timeout=DEADLINE_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        has_finished = False
    print(f"measured: {case} with {backend}: {'finished' if has_finished else 'FAILED'}", flush=True)
    return has_finished


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--as-rank-of", choices=BACKENDS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if arguments.as_rank_of:
        run_rank(arguments.cases[0], arguments.as_rank_of)
        return 0
    outcomes = [run_job(case, backend) for case in arguments.cases or CASES for backend in BACKENDS]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
