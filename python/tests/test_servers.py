"""The ways in which vLLM 0.36 and SGLang 1.0 make and use Gloo groups, on the real Gloo and then in its place."""

import gc
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, ProcessGroupGloo, ReduceOp

import allhands
from allhands.torch import _bases
from ranks import fork, with_torch

CPU, MINUTE = torch.device("cpu"), timedelta(seconds=60)
GLOO = ProcessGroup.BackendType.GLOO


@pytest.fixture(params=["real", "replaced"])
def switch(request):
    """A function that turns the switch on or leaves it off. Its `check` says that a group is what it should then be."""

    def prepare():
        if request.param == "replaced":
            allhands.replace_gloo()

    def check(group):
        backend = group._get_backend(CPU)
        assert isinstance(backend, ProcessGroupGloo)
        assert (type(backend) is ProcessGroupGloo) == (request.param == "real")

    prepare.check, prepare.is_on = check, request.param == "replaced"
    return prepare


def test_cpu_groups_beside_a_default_group_of_another_backend(switch, tmp_path):
    """Both servers give every group of devices a twin on Gloo. A backend that does nothing stands in for NCCL."""

    def body(rank):
        switch()
        dist.init_process_group("fake", store=dist.FileStore(str(tmp_path / "store"), 3), rank=rank, world_size=3)
        for layout in [[0, 1, 2]], [[0, 1], [2]], [[0], [1, 2]]:
            for ranks in layout:
                group = dist.new_group(ranks, backend="gloo", timeout=timedelta(hours=2))
                if rank not in ranks:
                    continue
                switch.check(group)
                assert dist.get_backend(group) == dist.Backend.GLOO
                dist.broadcast_object_list(handles := [f"queue of {rank}"], ranks[0], group)
                dist.all_gather_object(everyone := [None] * len(ranks), rank, group)
                dist.all_reduce(polls := torch.tensor([rank + 1, 7], dtype=torch.uint8), ReduceOp.MIN, group)
                dist.monitored_barrier(group, MINUTE, wait_all_ranks=True)
                assert (handles, everyone, polls.tolist()) == ([f"queue of {ranks[0]}"], ranks, [ranks[0] + 1, 7])
        dist.barrier(dist.new_group(backend="gloo"))

    pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    fork(body, 3)


def test_the_stateless_groups_of_vllm(switch, tmp_path):
    """They are put together by hand, made again after a fault, and reduce small tensors with sends and receives."""

    def body(rank):
        switch()
        for attempt in range(2):
            store = dist.PrefixStore(f"attempt{attempt}", dist.FileStore(str(tmp_path / f"store{attempt}"), 2))
            group, backend = ProcessGroup(store, rank, 2), ProcessGroupGloo(store, rank, 2, timeout=MINUTE)
            group._set_default_backend(GLOO)
            backend._set_sequence_number_for_group()
            if switch.is_on and _bases.Base is not _bases.Backend:
                with pytest.raises(allhands.Error, match=r"_register_backend .* needs torch 2\.14"):
                    group._register_backend(CPU, GLOO, backend)
                continue
            group._register_backend(CPU, GLOO, backend)
            del backend
            gc.collect()
            switch.check(group)
            group._get_backend(CPU)._set_default_timeout(2 * MINUTE)

            dist.all_reduce(is_busy := torch.tensor([rank], dtype=torch.int32), ReduceOp.MAX, group)
            works = (
                group.recv([theirs := torch.empty(1)], 1 - rank, 1 << 20),
                group.send([torch.ones(1) * rank], 1 - rank, 1 << 20),
            )
            assert [work.wait(timedelta(0)) for work in works] == [True, True]
            assert (is_busy, theirs) == (1, 1 - rank)
            group.shutdown()

    fork(body, 2)


@pytest.mark.skipif(torch.__version__ < "2.15", reason="this torch splits only groups of accelerators")
def test_the_split_groups_of_vllm(switch):
    def body(rank):
        group = dist.split_group(split_ranks=[[0, 2], [1]], group_desc="tp:cpu", backend="cpu:gloo", timeout=MINUTE)
        switch.check(group)
        dist.all_reduce(total := torch.tensor(rank), group=group)
        assert total == [2, 1, 2][rank]

    with_torch(body, backend="cpu:gloo", prepare=switch)


def test_the_pipeline_of_sglang(switch):
    """A thread receives ahead, lengths and then bytes, while the sender waits for its sends only rounds later."""

    def receive(group, messages):
        for _ in range(5):
            dist.irecv(length := torch.zeros(1, dtype=torch.long), 0, group, tag=2).wait()
            dist.irecv(message := torch.empty(length.item(), dtype=torch.uint8), 0, group, tag=2).wait()
            messages.append(message.numpy().tobytes())

    def body(rank):
        group, expected, messages, sends = dist.new_group(backend="gloo"), [b"x" * 10**n for n in range(2, 7)], [], []
        switch.check(group)
        receiver = threading.Thread(target=receive, args=(group, messages), daemon=True)
        if rank == 1:
            receiver.start()
        for message in expected:
            if rank == 0:
                parts = torch.tensor([len(message)]), torch.frombuffer(bytearray(message), dtype=torch.uint8)
                sends += [dist.isend(part, 1, group, tag=2) for part in parts]
            dist.all_gather_into_tensor(torch.empty(2), torch.ones(1), group)
        assert all(send.wait() for send in sends)
        if rank == 1:
            receiver.join()
            assert messages == expected

    with_torch(body, 2, backend="gloo", prepare=switch)


def test_the_group_that_sglang_takes_weights_through(switch, tmp_path):
    """It is a second world, in which the trainer comes first."""

    def body(rank):
        store, c10d = dist.PrefixStore("weights", dist.FileStore(str(tmp_path / "store"), 2)), dist.distributed_c10d
        group, _ = c10d._new_process_group_helper(
            2, 1 - rank, [], dist.Backend("gloo"), store, "weights", timeout=MINUTE
        )
        c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
        switch.check(group)
        dist.broadcast(weights := torch.tensor(rank), 0, group, async_op=True).wait()
        dist.broadcast(request := torch.tensor(rank), 0, dist.new_group(backend="gloo"))
        assert (weights, request) == (1, 0)
        dist.destroy_process_group(group)

    with_torch(body, 2, backend="gloo", prepare=switch)
