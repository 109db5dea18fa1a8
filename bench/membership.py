"""Times a change of members, beside Gloo.

    python bench/membership.py [--ranks 16] [--rounds 9] [--idle]

"recover" is from the kill of rank 0, for which the others wait in an allreduce, to the end of the slowest survivor's
next allreduce. "admit" is from the members' decision to take in one that waits to the same point. Each round is a new
job, and the contenders take turns. Gloo does not tell all ranks of a death, so some may wait out their timeout of 10 s;
with `--idle` the survivors are in no call, and all begin to recover at the moment of the kill.

`Elastic` finds out who is left and agrees on it within that time. The others are told for nothing. "gloo, anew" makes a
new group in a store, which is all that a torch without `_reconfigure` can do.
"""

import argparse
import contextlib
import multiprocessing
import os
import signal
import socket
import statistics
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist

import allhands

FORK = multiprocessing.get_context("fork")
TIMEOUT = timedelta(seconds=10)


class Contender(Protocol):
    """Made by processes 0 to `size`, of which the last is at first no member."""

    def all_reduce(self, tensor: torch.Tensor) -> object: ...
    def recover(self) -> None: ...
    def await_newcomer(self) -> None: ...
    def admit(self) -> None: ...


class Elastic:
    def __init__(self, process: int, size: int, port: int) -> None:
        self.address, self.options = f"127.0.0.1:{port}", allhands.Options(timeout=TIMEOUT, majority=True)
        self.is_member = process < size
        if self.is_member:
            self.job = allhands.Elastic.connect(process, size, self.address, self.options)

    def all_reduce(self, tensor: torch.Tensor) -> None:
        self.job.group.all_reduce(tensor)

    def recover(self) -> None:
        self.job.recover()

    def await_newcomer(self) -> None:
        while self.is_member and not self.job.waiting():
            time.sleep(0.01)

    def admit(self) -> None:
        if self.is_member:
            self.job.admit()
        else:
            self.job = allhands.Elastic.join(self.address, self.options)


class Told:
    """A contender that is given its members. The store is served by the process that never dies."""

    def __init__(self, process: int, size: int, port: int) -> None:
        self.process, self.size = process, size
        self.store = dist.TCPStore("127.0.0.1", port, None, process == size, TIMEOUT, wait_for_workers=False)
        self.prepare()
        if process < size:
            self.form(0, range(size))
            self.exchange_handles(1, range(size))

    def prepare(self) -> None:
        self.group: Any = None

    def exchange_handles(self, number: int, processes: Sequence[int]) -> None:
        """Gets ready to `form` a group of some of these. It is not timed."""

    def form(self, number: int, processes: Sequence[int]) -> None:
        # Closing its connections is what passes the failure on.
        self.group = None
        store = dist.PrefixStore(str(number), self.store)
        self.group = dist.ProcessGroupGloo(store, processes.index(self.process), len(processes), TIMEOUT)

    def all_reduce(self, tensor: torch.Tensor) -> None:
        self.group.allreduce([tensor]).wait()

    def recover(self) -> None:
        self.form(1, range(1, self.size))

    def await_newcomer(self) -> None:
        self.exchange_handles(2, range(1, self.size + 1))

    def admit(self) -> None:
        self.form(2, range(1, self.size + 1))


class Reconfigured(Told):
    def __init__(self, backend: str, process: int, size: int, port: int) -> None:
        self.backend = backend
        super().__init__(process, size, port)

    def prepare(self) -> None:
        everyone: dict[str, Any] = {"store": self.store, "rank": self.process, "world_size": self.size + 1}
        dist.init_process_group(self.backend, timeout=TIMEOUT, enable_reconfigure=True, **everyone)
        self.group = dist.group.WORLD
        self.exchange_handles(0, range(self.size + 1))

    def exchange_handles(self, number: int, processes: Sequence[int]) -> None:
        self.store.set(f"handle{number}/{self.process}", dist._get_reconfigure_handle())
        self.handles = {process: self.store.get(f"handle{number}/{process}").decode() for process in processes}

    def form(self, number: int, processes: Sequence[int]) -> None:
        dist._reconfigure(number, [self.handles[process] for process in processes], timeout=TIMEOUT).wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=16, help="at least 3")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--idle", action="store_true")
    arguments = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    contenders: dict[str, Callable[[int, int, int], Contender]] = {"allhands, Elastic": Elastic, "gloo, anew": Told}
    for backend in ("allhands", "gloo") if hasattr(dist, "_reconfigure") else ():
        contenders[f"{backend}, _reconfigure"] = partial(Reconfigured, backend)
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for _ in range(arguments.rounds):
        for name, make in contenders.items():
            times[name].append(Round(make, arguments.ranks, arguments.idle).run())

    print(f"{arguments.ranks} ranks on {os.cpu_count()} cores, torch {torch.__version__}; median (worst) in ms")
    for name, rounds in sorted(times.items()):
        recover, admit = (f"{statistics.median(ms):7.1f} ({max(ms):.1f})" for ms in zip(*rounds, strict=True))
        print(f"{name:24} recover {recover:20} admit {admit}")


class Round:
    def __init__(self, make: Callable[[int, int, int], Contender], size: int, is_idle: bool) -> None:
        self.make, self.size, self.is_idle = make, size, is_idle
        with socket.create_server(("127.0.0.1", 0)) as server:
            self.port = server.getsockname()[1]
        self.members, self.survivors, self.last = FORK.Barrier(size), FORK.Barrier(size - 1), FORK.Barrier(size)
        self.killed = FORK.Value("d")
        self.recovered, self.deciding, self.admitted = (FORK.Array("d", size + 1) for _ in range(3))

    def run(self) -> tuple[float, float]:
        processes = [FORK.Process(target=self.take_part, args=[process]) for process in range(self.size + 1)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        if any(process.exitcode for process in processes[1:]):
            raise SystemExit("a rank has failed")
        recover, admit = max(self.recovered[:]) - self.killed.value, max(self.admitted[:]) - min(self.deciding[1:-1])
        return recover * 1e3, admit * 1e3

    def take_part(self, process: int) -> None:
        signal.alarm(60)
        contender = self.make(process, self.size, self.port)
        if process < self.size:
            check(contender, self.size)
            self.members.wait()
            if process == 0:
                self.killed.value = time.monotonic() + 0.2
            self.members.wait()
            if process == 0 or self.is_idle:
                time.sleep(max(0, self.killed.value - time.monotonic()))
            if process == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            if not self.is_idle:
                with contextlib.suppress(RuntimeError):
                    check(contender, self.size)
            contender.recover()
            self.recovered[process] = check(contender, self.size - 1)
        self.last.wait()
        contender.await_newcomer()
        if process < self.size:
            time.sleep(0.1)
            self.survivors.wait()
            self.deciding[process] = time.monotonic()
        contender.admit()
        self.admitted[process] = check(contender, self.size)
        self.last.wait()
        os._exit(0)


def check(contender: Contender, size: int) -> float:
    """Makes an allreduce, and returns when it ended."""
    contender.all_reduce(tensor := torch.ones(2))
    ended = time.monotonic()
    if tensor.tolist() != [size, size]:
        raise SystemExit("a wrong sum")
    return ended


if __name__ == "__main__":
    main()
