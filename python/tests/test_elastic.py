"""Ranks leave and join: through `allhands.Elastic`, torch's `_reconfigure` and its `shrink_group`."""

import os
import re
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import allhands
import allhands.torch
from allhands.torch import _bases
from ranks import FORK, PYTHON, die, eventually, fork, free_port, run, with_torch

MINUTE = timedelta(minutes=1)
OPTIONS = allhands.Options(timeout=MINUTE, connect_timeout=MINUTE, majority=True)

needs_reconfigure = pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="this torch cannot reconfigure")
needs_backend = pytest.mark.skipif(_bases.Base is _bases.ProcessGroup, reason="this torch takes no backend in Python")
by_both_names = pytest.mark.parametrize(
    ("backend", "prepare"), [("allhands", lambda: None), ("gloo", allhands.replace_gloo)], ids=["allhands", "gloo"]
)


def meet(store, name, processes, own, value=""):
    """Waits for `processes` in `store`, and returns each one's value."""
    store.set(f"{name}/{own}", value)
    return [store.get(f"{name}/{process}").decode() for process in processes]


def check_torch(rank, size):
    """The default group has this rank and size, and its calls, its messages, its subgroups and DDP work."""
    assert (dist.get_rank(), dist.get_world_size()) == (rank, size)
    dist.all_reduce(total := torch.tensor([rank + 1.0]))
    assert total.item() == size * (size + 1) / 2
    if size > 1:
        sent = dist.isend(torch.tensor([rank]), (rank + 1) % size)
        dist.recv(received := torch.tensor([-1]), (rank - 1) % size)
        assert sent.wait() and received.item() == (rank - 1) % size
    dist.barrier(dist.new_group())
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([[rank + 1.0]])).sum().backward()
    assert model.module.weight.grad.item() == pytest.approx((size + 1) / 2)


def test_numpy_ranks_die_join_and_leave():
    address = f"127.0.0.1:{free_port()}"
    # A death must not cut short another rank's last call.
    founders, last_two = FORK.Barrier(3), FORK.Barrier(2)

    def members(job, process):
        job.group.all_gather(numpy.array([process]), processes := numpy.zeros(job.group.size, int))
        return processes.tolist()

    def body(process):
        if process < 3:
            job = allhands.Elastic.connect(process, 3, address, OPTIONS)
            while job.waiting() == 0:
                time.sleep(0.01)
            assert (job.epoch, job.newcomers, members(job, process)) == (0, [], [0, 1, 2])
            assert not job.has_failed()
            founders.wait()
            if process == 0:
                die()
            with pytest.raises(allhands.Error):
                job.group.barrier()
            assert job.has_failed()
            job.recover()
            # It may have waited only at the rank that died.
            while job.group.size < 3:
                job.admit()
        else:
            with pytest.raises(allhands.Error, match="ALLHANDS_MAJORITY differs") as refusal:
                allhands.Elastic.join(address)
            assert refusal.value.kind == "settings"
            job = allhands.Elastic.join(address, OPTIONS)
        assert (job.newcomers, members(job, process)) == ([2], [1, 2, 3])
        assert not job.admit()
        if process == 1:
            job.leave()
            with pytest.raises(allhands.Error, match="has left"):
                job.admit()
            return
        assert job.admit() and (job.newcomers, members(job, process)) == ([], [2, 3])
        last_two.wait()
        if process == 2:
            die()
        with pytest.raises(allhands.Error) as refusal:
            job.recover()
        assert refusal.value.kind == "minority"

    fork(body, 4, killed=[0, 2])


def test_a_change_counts_although_a_handlers_exception_follows_it():
    address = f"127.0.0.1:{free_port()}"
    formed, pids, has_raised = FORK.Barrier(2), FORK.SimpleQueue(), FORK.Event()

    def handler(*_):
        has_raised.set()
        raise ValueError

    def body(rank):
        # As in Gloo's place.
        allhands._native.defer_handler_exceptions()
        signal.signal(signal.SIGUSR1, handler)
        job = allhands.Elastic.connect(rank, 2, address, OPTIONS)
        formed.wait()
        if rank == 0:
            pids.put(os.getpid())
            with pytest.raises(ValueError):
                job.recover()
        else:
            # Rank 0 fails the old group once it is inside its call.
            eventually(job.has_failed)
            os.kill(pids.get(), signal.SIGUSR1)
            has_raised.wait()
            job.recover()
        job.group.barrier()
        assert job.epoch == 1

    fork(body, 2)


def test_ctrl_c_ends_the_wait_of_a_newcomer():
    def body(_):
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            allhands.Elastic.join(f"127.0.0.1:{free_port()}")

    fork(body, 1)


def test_survivors_of_an_ordinary_job_become_the_default_group():
    def body(rank):
        meet(dist.distributed_c10d._get_default_store(), "formed", range(3), rank)
        if rank == 0:
            die()
        with pytest.raises(dist.DistBackendError):
            dist.barrier()
        survivors = allhands.torch.group_of().subgroup([1, 2])
        world = allhands.torch.init_process_group(survivors)
        assert allhands.torch.init_process_group(survivors) is world
        check_torch(rank - 1, 2)
        with pytest.raises(RuntimeError, match="has no store"):
            dist.new_group(backend="gloo")
        with pytest.raises(RuntimeError, match="has no store"):
            dist.new_group(pg_options=allhands.Options(reproducible=True))

    with_torch(body, killed=[0])


def test_the_example_reaches_the_loss_of_an_undisturbed_run():
    example = Path(__file__).parents[2] / "examples" / "elastic.py"
    output = run(PYTHON, "-m", "allhands", "run", "--ranks", 3, "--restarts", 2, "--", PYTHON, example)
    assert output.count("restarting it") == 2, output
    assert len(re.findall(r"step 120: loss (0\.\d+), undisturbed \1$", output, re.MULTILINE)) == 3, output


@needs_backend
@by_both_names
@pytest.mark.parametrize("flags", [0, 1])
def test_shrink_group_after_each_of_two_deaths(backend, prepare, flags):
    def body(rank):
        store = dist.distributed_c10d._get_default_store()
        for victim in range(2):
            check_torch(rank - victim, 4 - victim)
            meet(store, f"checked{victim}", range(victim, 4), rank)
            if rank == victim:
                die()
            with pytest.raises(dist.DistBackendError):
                dist.barrier()
            dist.shrink_group([0], shrink_flags=flags)
        check_torch(rank - 2, 2)

    with_torch(body, 4, backend=backend, prepare=prepare, killed=[0, 1])


@needs_reconfigure
@by_both_names
def test_reconfigure_renumbers_shrinks_and_grows_after_the_store_has_died(backend, prepare, tmp_path):
    port = free_port()

    def body(process):
        prepare()
        files = dist.FileStore(str(tmp_path / "store"))
        store = dist.TCPStore("127.0.0.1", port, 4, process == 0, MINUTE)
        dist.init_process_group(backend, store=store, rank=process, world_size=4, enable_reconfigure=True)
        assert dist._supports_reconfigure() and (dist.get_rank(), dist.get_world_size()) == (process, 4)
        with pytest.raises(dist.DistBackendError, match="must be reconfigured"):
            dist.all_reduce(torch.ones(1))
        dist.barrier(dist.new_group())
        handles = meet(files, "handle", range(4), process, dist._get_reconfigure_handle())

        def reconfigure(uuid, processes):
            if process in processes:
                dist._reconfigure(uuid, [handles[each] for each in processes], timeout=MINUTE).wait()
                check_torch(processes.index(process), len(processes))
                assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(len(processes)))

        reconfigure(1, [0, 1, 2])
        meet(files, "checked", range(4), process)
        if process == 0:
            die()
        if process < 3:
            with pytest.raises(dist.DistBackendError):
                dist.barrier()
        reconfigure(2, [2, 1])
        reconfigure(3, [2, 3, 1])
        reconfigure(10 + process, [process])
        dist._reconfigure(4, set(handles[1:]), timeout=MINUTE).wait()
        check_torch(sorted(handles[1:]).index(handles[process]), 3)
        dist.destroy_process_group()

    fork(body, 4, killed=[0])


@needs_reconfigure
def test_reconfigure_refuses_bad_arguments_and_fails_the_calls_under_way():
    def body(rank):
        store, own = dist.distributed_c10d._get_default_store(), dist._get_reconfigure_handle()
        handles = meet(store, "handle", range(2), rank, own)
        dist._reconfigure(1, handles).wait()
        refused = {"already used": (1, handles), "own handle": (2, [handles[1 - rank]]), "twice": (2, [own, own])}
        for reason, arguments in {**refused, "not a handle": (2, [own, "0:1"])}.items():
            with pytest.raises(dist.DistBackendError, match=reason):
                dist._reconfigure(*arguments)
        check_torch(rank, 2)
        meet(store, "checked", range(2), rank)

        if rank == 0:
            unfinished = dist.all_reduce(torch.ones(1), async_op=True)
            with pytest.raises(dist.DistBackendError, match="rank 1 has not joined"):
                dist._reconfigure(2, handles, timeout=timedelta(seconds=0.2))
            with pytest.raises(RuntimeError, match="reconfigured"):
                unfinished.wait()
        meet(store, "timed out", range(2), rank)
        dist._reconfigure(3, handles).wait()
        check_torch(rank, 2)

    with_torch(body, 2, enable_reconfigure=True)


@needs_backend
def test_shrink_group_wakes_ranks_that_wait_in_subgroups():
    def body(rank):
        column = dist.new_group([0, 2], timeout=timedelta(minutes=10))
        meet(dist.distributed_c10d._get_default_store(), "formed", range(3), rank)
        if rank == 1:
            die()
        with pytest.raises(dist.DistBackendError):
            dist.barrier(column if rank == 2 else None)
        dist.shrink_group([1], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        check_torch(rank // 2, 2)

    with_torch(body, killed=[1], timeout=timedelta(minutes=10))


def test_has_failed_is_about_calls_that_failed():
    address, has_timed_out = f"127.0.0.1:{free_port()}", FORK.Event()

    def body(rank):
        job = allhands.Elastic.connect(rank, 2, address, OPTIONS)
        subgroup = job.group.subgroup([0, 1])
        if rank == 1:
            subgroup.close()
            assert has_timed_out.wait(60)
            return
        eventually(lambda: subgroup.survivors() == [0])
        assert not job.has_failed()
        with pytest.raises(allhands.Error, match="timed out"):
            job.group.with_timeout(0.2).subgroup([1, 0])
        assert job.has_failed()
        has_timed_out.set()

    fork(body, 2)


def test_a_job_whose_ranks_all_crash_fails_despite_restarts():
    program = "import allhands, time; allhands.Elastic.from_env().group.barrier(); time.sleep(1); exit(7)"
    run(PYTHON, "-m", "allhands", "run", "--ranks", 2, "--restarts", 5, "--", PYTHON, "-c", program, status=7)


def test_a_restarted_rank_that_is_never_admitted_does_not_end_the_job(tmp_path):
    program = f"""if True:
        import allhands, os, pathlib, time
        gave_up = pathlib.Path({str(tmp_path / "gave_up")!r})
        try:
            job = allhands.Elastic.from_env(allhands.Options(connect_timeout=1) if os.getenv("ALLHANDS_JOIN") else None)
        except allhands.Error:
            gave_up.touch()
            raise
        job.group.barrier()
        if job.group.rank == 1:
            exit(7)
        while not gave_up.exists():
            time.sleep(0.1)
        time.sleep(2)
        print("saved")
    """
    assert "saved" in run(PYTHON, "-m", "allhands", "run", "-n", 2, "--restarts", 1, "--", PYTHON, "-c", program)
