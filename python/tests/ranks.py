"""Runs a function on ranks that are forked from the test process, which has imported torch once for all of them."""

import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta

import pytest
import torch.distributed as dist

import allhands

PATIENCE_SECONDS = 120
PYTHON = sys.executable
TORCHRUN = (
    PYTHON,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
)
FORK = multiprocessing.get_context("fork")

_reserved = []


def fork(body, size, *, killed=()):
    """Returns what `body(rank)` returned on each rank. The ranks in `killed` must die of SIGKILL instead."""
    pipes, processes = {}, []
    for rank in range(size):
        reader, writer = FORK.Pipe(duplex=False)
        processes.append(FORK.Process(target=_run_rank, args=(body, rank, writer)))
        processes[-1].start()
        writer.close()
        pipes[reader] = rank
    results, deadline = [None] * size, time.monotonic() + PATIENCE_SECONDS
    try:
        while pipes:
            ready = multiprocessing.connection.wait(pipes, deadline - time.monotonic())
            for rank in () if ready else pipes.values():
                os.kill(processes[rank].pid, signal.SIGABRT)  # Shows where it is.
            assert ready, f"ranks {sorted(pipes.values())} hang"
            for reader in ready:
                rank = pipes.pop(reader)
                try:
                    failure, results[rank] = reader.recv()
                except EOFError:
                    processes[rank].join()
                    code = processes[rank].exitcode
                    failure = None if rank in killed and code == -signal.SIGKILL else f"ended with status {code}"
                if failure:
                    pytest.fail(f"rank {rank}: {failure}", pytrace=False)
    finally:
        for rank in pipes.values():
            processes[rank].terminate()
        for process in processes:
            process.join(10)
            process.kill()
    return results


def with_group(body, size=3, killed=(), **options):
    """As `fork`, with each rank's `allhands.Group` in place of its number."""
    address = f"127.0.0.1:{free_port()}"

    def connected(rank):
        with allhands.connect(rank, size, address, allhands.Options(timeout="1 min", **options)) as group:
            body(group)

    fork(connected, size, killed=killed)


def with_torch(body, size=3, *, backend="allhands", killed=(), prepare=lambda: None, **arguments):
    """As `fork`, between `init_process_group` with `arguments` and `destroy_process_group`."""

    def initialised(rank):
        prepare()
        options = {"timeout": timedelta(seconds=PATIENCE_SECONDS / 2), **arguments}
        dist.init_process_group(backend, f"file://{directory}/store", rank=rank, world_size=size, **options)
        result = body(rank)
        if dist.is_initialized():
            dist.destroy_process_group()
        return result

    with tempfile.TemporaryDirectory() as directory:
        return fork(initialised, size, killed=killed)


def with_gloo_replaced(body, size=2, **arguments):
    """As `with_torch`, for a program that says "gloo" and has the switch on."""
    return with_torch(body, size, **{"backend": "gloo", "prepare": allhands.replace_gloo, **arguments})


def run(*command, status=0, **environment):
    """Runs a program, and returns what it wrote to both its streams."""
    command, environment = [str(word) for word in command], {**os.environ, **environment}
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900, env=environment
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def missing(what):
    """Skips a test for want of something that CI installs, and so fails it there."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS / 4
    while not condition():
        assert time.monotonic() < deadline, "the condition has not come true"
        time.sleep(0.01)


def free_port():
    """A port that stays bound, so that the system gives it to nobody else. A server can still listen there."""
    _reserved.append(reservation := socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation.getsockname()[1]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def _run_rank(body, rank, writer):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable(2)
    try:
        writer.send((None, body(rank)))
    except BaseException:
        writer.send((traceback.format_exc(), None))
    os._exit(0)
