"""The ways in which torch's groups are made, and what becomes of those that are dropped."""

import contextlib
import ctypes
import gc
import os
import shutil
import subprocess
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import allhands.torch
from ranks import FORK, eventually, fork, missing, with_group, with_torch

CLONE_NEWNET = 0x40000000


def total(value, group=None):
    dist.all_reduce(result := torch.tensor(value), group=group)
    return result.item()


def second_world(path, rank, size):
    """As trainers make one, to send weights to a server."""
    helper = dist.distributed_c10d._new_process_group_helper
    store = dist.FileStore(str(path), size)
    group, _ = helper(size, rank, [], "allhands", store, group_name=path.name, timeout=timedelta(seconds=60))
    dist.distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
    return group


@pytest.mark.parametrize("members", [[2, 1, 0], [1, 2], [2, 0]], ids=str)
@pytest.mark.parametrize("backend", ["allhands", "gloo"])
def test_a_second_world_is_not_taken_for_the_default_group(tmp_path, backend, members):
    def body(rank):
        if rank in members:
            world = second_world(tmp_path / "weights", members.index(rank), len(members))
        for ranks in [0, 1, 2], [0, 1]:
            group = dist.new_group(ranks, backend="allhands")
            if rank in ranks:
                dist.broadcast(result := torch.tensor(rank), 0, group)
                assert result == 0
        if rank in members:
            dist.broadcast(result := torch.tensor(rank), 0, world)
            assert result == members[0]

    with_torch(body, backend=backend)


@pytest.mark.parametrize("backend", ["allhands", "gloo"])
def test_ranks_may_destroy_or_abort_a_group_at_different_times(backend):
    def body(rank):
        first = dist.new_group(backend="allhands")
        if rank == 0:
            dist.destroy_process_group(first)
            if backend == "allhands":
                dist.group.WORLD.abort()
        assert total(1, dist.new_group(backend="allhands")) == 2

    with_torch(body, 2, backend=backend)


def test_split_group():
    def body(rank):
        split = dist.group.WORLD.split_group([0, 2], timeout=timedelta(seconds=77), group_name="pair")
        assert (split is None) == (rank == 1)
        if split is not None:
            assert (split.rank(), split.group_name, total(10**rank, split)) == (rank // 2, "pair", 101)
            assert allhands.torch.group_of(split).timeout == 77
        # Earlier versions split only a default group that is bound to an accelerator.
        if torch.__version__ >= "2.15":
            assert total(10**rank, dist.split_group(split_ranks=[[0, 1], [2]])) == [11, 11, 100][rank]

    with_torch(body)


def test_merge_remote_group(tmp_path):
    def body(rank):
        alone = [dist.new_group([member]) for member in range(2)][rank]
        merged = alone.merge_remote_group(dist.FileStore(str(tmp_path / "store"), 2), 2, group_name="both")
        assert (merged.size(), merged.group_name) == (2, "both")
        assert (total(rank + 1, merged), total(merged.rank(), merged)) == (3, 1)

    with_torch(body, 2)


@pytest.mark.skipif(torch.__version__ < "2.15", reason="this torch binds only to accelerators")
def test_a_default_group_that_is_bound_to_a_device():
    def body(rank):
        dist.barrier()
        pair = dist.new_group([0, 2])
        assert rank == 1 or total(rank, pair) == 2
        assert (dist.split_group(split_ranks=[[0, 1]]) in (None, dist.GroupMember.NON_GROUP_MEMBER)) == (rank == 2)

    with_torch(body, device_id=torch.device("cpu", 0))


def test_a_process_group_from_a_store(tmp_path):
    def body(rank):
        store = dist.FileStore(str(tmp_path / "store"), 2)
        for _ in range(2):
            group = allhands.torch.process_group(store, rank, 2, allhands.Options(timeout=50))
            gc.collect()
            assert (group.rank(), group.size(), total(rank + 1, group)) == (rank, 2, 3)
            assert allhands.torch.group_of(group).timeout == 50
            group.shutdown()
        assert not dist.is_initialized()

    fork(body, 2)


def test_a_store_in_python_needs_only_what_gloo_needs(tmp_path):
    class Directory(dist.Store):
        def set(self, key, value):
            (partial := tmp_path / str(os.getpid())).write_bytes(value)
            partial.rename(tmp_path / key.replace("/", "_"))

        def get(self, key):
            self.wait([key], timedelta(seconds=60))
            return (tmp_path / key.replace("/", "_")).read_bytes()

        def wait(self, keys, timeout):
            deadline = time.monotonic() + timeout.total_seconds()
            while not all((tmp_path / key.replace("/", "_")).exists() for key in keys):
                if time.monotonic() > deadline:
                    raise LookupError(keys)
                time.sleep(0.001)

    def body(rank):
        store = Directory()
        for _ in range(2):
            dist.init_process_group("allhands", store=store, rank=rank, world_size=3)
            assert total(rank) == 3
            dist.destroy_process_group()

    fork(body, 3)


def test_a_group_may_cross_hosts_whatever_the_launcher_said_of_its_own(monkeypatch):
    """Each rank is a job of one, on a host of its own, as a trainer and its server are."""
    if os.geteuid() or not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"]).returncode:
        missing("root, iproute2 and network namespaces")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    monkeypatch.setenv("WORLD_SIZE", "1")

    def body(rank):
        assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
        pids[rank] = os.getpid()
        step.wait()
        if rank == 0:
            subprocess.run(f"ip link add wire0 type veth peer name wire1 netns {pids[1]}".split(), check=True)
        step.wait()
        for command in f"address add 10.9.0.{rank + 1}/24 dev wire{rank}", f"link set wire{rank} up", "link set lo up":
            subprocess.run(["ip", *command.split()], check=True)
        step.wait()
        dist.init_process_group("allhands", "tcp://10.9.0.1:29500", timedelta(seconds=30), 2, rank)
        assert total(rank + 1) == 3
        step.wait()

    pids, step = FORK.Array("i", 2), FORK.Barrier(2, timeout=60)
    fork(body, 2)


def test_ranks_of_one_host_listen_only_on_loopback():
    def body(rank):
        store = dist.FileStore(path, 2)
        dist.init_process_group("allhands", store=store, rank=rank, world_size=2)
        sockets = {descriptor.removeprefix("socket:[").rstrip("]") for descriptor in descriptors()}
        rows = [line.split() for kind in ("tcp", "tcp6") for line in Path(f"/proc/net/{kind}").read_text().splitlines()]
        listening = [row[1].split(":")[0] for row in rows if row[3] == "0A" and row[9] in sockets]
        assert listening == ["0100007F"]
        dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/store"
        fork(body, 2)


def descriptors():
    links = []
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(path))
    return links


def resources():
    return np.array([len(descriptors()), Path("/proc/self/maps").read_text().count("memfd:")])


def test_dropped_subgroups_give_back_their_descriptors_and_shared_memory():
    def body(world):
        world.all_reduce(np.ones(1 << 17))
        before = resources()
        for _ in range(20):
            group = world.subgroup([0, 1])
            group.all_reduce(np.ones(1 << 17))
        assert (resources() > before).all()
        del group
        eventually(lambda: (resources() <= before).all())
        world.barrier()

    with_group(body, 2)


def test_a_dropped_process_group_gives_back_everything(tmp_path):
    def body(rank):
        gc.disable()
        store, before = dist.FileStore(str(tmp_path / "store"), 2), resources()
        group = allhands.torch.process_group(store, rank, 2)
        dist.all_reduce(torch.ones(1 << 17), group=group, async_op=True).wait()
        assert (resources() > before).all()
        del group
        eventually(lambda: (resources() <= before).all())

    fork(body, 2)


def test_dropping_a_group_neither_waits_for_a_peer_nor_loses_its_calls():
    def body(world):
        group, values = world.subgroup([0, 1]), np.full(1 << 17, world.rank + 1)
        if world.rank == 0:
            group.start.all_reduce(values)
            del group
            gc.collect()
        # Rank 1 makes its call only once rank 0 is past the collection.
        world.barrier()
        if world.rank == 1:
            group.all_reduce(values)
        eventually(lambda: (values == 3).all())

    with_group(body, 2)


def test_any_handle_keeps_a_group_open():
    def body(world):
        brief, start = world.subgroup([0, 1]).with_timeout(50), world.subgroup([0, 1]).start
        receive = world.subgroup([0, 1]).start.receive(bytearray(1))
        gc.collect()
        brief.barrier()
        start.barrier().wait()
        assert not receive.wait_for(0.2)
        world.barrier()

    with_group(body, 2)
