"""exits.py JOBS: runs jobs whose ranks leave through the interpreter's own exit, with their groups still open.

JOBS of them end well, and then come the special cases. Ranks are forked, so that torch is imported once. Nothing here
imports allhands: torch must find it by itself.
"""

# ruff: noqa: E402

import atexit

# Handlers run last to first, so this one runs after any that torch or allhands has.
last_calls = []
atexit.register(lambda: [call() for call in last_calls])

import os
import shutil
import sys
import tempfile
import threading
import time
from datetime import timedelta

import torch
import torch._dynamo
import torch.distributed as dist

TIMEOUT_SECONDS = 60


def train(job, rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4), process_group=dist.new_group())
    model(torch.ones(4)).sum().backward()
    match job % 4:
        case 1:
            dist.broadcast(torch.ones(4), 0)
        case 2:
            dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(lambda done: done.value()[0].sum())
        case 3:
            dist.irecv(torch.ones(4, 4).t(), 1 - rank)
    return model


def last_call_in_an_exit_handler(rank):
    def call():
        try:
            dist.all_reduce(total := torch.ones(1))
            assert dist.all_reduce(total, async_op=True).get_future().wait()[0] == 4
        except BaseException as error:
            print(error, flush=True)
            os._exit(9)

    last_calls.append(call)


def last_calls_from_a_destructor(rank):
    class Model:
        def __del__(self, group=dist.group.WORLD, total=torch.ones(1), leave=os._exit):  # noqa: B008
            (group.recv if rank else group.send)([total], 1 - rank, 0).wait()
            group.allreduce([total]).get_future().wait()
            if total.item() != 2:
                leave(9)

    return Model()


def a_started_call_and_a_late_peer(rank):
    time.sleep(3 * rank)
    work = dist.all_reduce(total := torch.ones(1 << 20), async_op=True)
    assert rank == 0 or (work.wait() and total[-1] == 2)


def a_daemon_thread_in_a_receive(rank):
    threading.Thread(target=dist.recv, args=(torch.ones(1), 1 - rank), daemon=True).start()
    time.sleep(0.2)


def fail(rank, *, destroys=False):
    """Rank 1 leaves a call unfinished in one group, while rank 0 waits for it in another."""
    other = dist.new_group()
    if rank == 0:
        try:
            dist.barrier()
        except RuntimeError as error:
            sys.exit(4 if error.kind == "left" else 9)
    try:
        dist.all_reduce(torch.ones(4), group=other, async_op=True).get_future()
        sys.exit(3)
    finally:
        if destroys:
            dist.destroy_process_group()


def fail_and_destroy(rank):
    fail(rank, destroys=True)


def run(name, body, expected):
    children, start = [], time.monotonic()
    for rank in range(2):
        if (child := os.fork()) == 0:
            dist.init_process_group(
                "allhands", f"file://{directory}/{name}", timedelta(seconds=TIMEOUT_SECONDS), 2, rank
            )
            kept.append(body(rank))
            sys.exit()
        children.append(child)
    statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    is_right = statuses == expected and time.monotonic() - start < TIMEOUT_SECONDS
    print(
        f"{name}: {'right' if is_right else f'statuses {statuses} after {time.monotonic() - start:.0f} s'}", flush=True
    )


directory, kept = tempfile.mkdtemp(), []
for job in range(int(sys.argv[1])):
    run(f"job{job}", lambda rank, job=job: train(job, rank), [0, 0])
for body in last_call_in_an_exit_handler, last_calls_from_a_destructor:
    run(body.__name__, body, [0, 0])
for body in a_started_call_and_a_late_peer, a_daemon_thread_in_a_receive:
    run(body.__name__, body, [0, 0])
for body in fail, fail_and_destroy:
    run(body.__name__, body, [4, 3])
shutil.rmtree(directory)
