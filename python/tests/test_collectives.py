"""Every call of torch.distributed, blocking and not, against what one process computes."""

import functools
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp, _shard
from torch.testing import assert_close

import allhands
from allhands.torch import _bases
from ranks import eventually, fork, free_port, with_torch

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
SIZE = 3
RANKS = range(SIZE)


def values(rank, *shape):
    """Whole numbers that differ by rank and position, so that every order of adding them gives the same bits."""
    return (torch.arange(torch.Size(shape).numel()) * 7 % 11 + 3 * rank + 1).float().reshape(shape)


def in_both_modes(body, device):
    """Runs `body(rank, call)`, where `call` makes a call blocking, and again where it starts it and waits."""

    def run(rank):
        torch.set_default_device(device)
        body(rank, lambda function, *arguments, **options: function(*arguments, **options))
        body(rank, lambda function, *arguments, **options: function(*arguments, **options, async_op=True).wait())

    with_torch(run)


def premultiplied(factor):
    return dist._make_nccl_premul_sum(factor)


def test_reductions(device):
    def body(rank, call):
        floats = torch.stack([values(r, 6, 5) for r in RANKS])
        integers = floats.long()
        for op, everyone, expected in [
            (ReduceOp.SUM, floats, floats.sum(0)),
            (ReduceOp.AVG, floats, floats.mean(0)),
            (ReduceOp.PRODUCT, floats, floats.prod(0)),
            (ReduceOp.MIN, floats, floats.amin(0)),
            (ReduceOp.MAX, floats, floats.amax(0)),
            (premultiplied(0.5), floats, floats.sum(0) / 2),
            (premultiplied(torch.tensor([0.25])), floats, floats.sum(0) / 4),
            (ReduceOp.BAND, integers, functools.reduce(torch.bitwise_and, integers)),
            (ReduceOp.BOR, integers, functools.reduce(torch.bitwise_or, integers)),
            (ReduceOp.BXOR, integers, functools.reduce(torch.bitwise_xor, integers)),
        ]:
            own = everyone[rank]
            call(dist.all_reduce, result := own.clone(), op)
            assert_close(result, expected)
            call(dist.all_reduce_coalesced, results := [own[:1].clone(), own[1:].clone()], op)
            assert_close(torch.cat(results), expected)
            call(dist.reduce, result := own.clone(), 1, op)
            assert_close(result, expected if rank == 1 else own)

            source = own.clone()
            call(dist.reduce_scatter_tensor, result := torch.empty_like(own[:2]), source, op)
            assert_close(result, expected.chunk(SIZE)[rank])
            for rows in [2, 2, 2], [1, 0, 5]:
                call(dist.reduce_scatter, result := torch.empty_like(own[: rows[rank]]), list(source.split(rows)), op)
                assert_close(result, expected.split(rows)[rank])
            assert_close(source, own)

    in_both_modes(body, device)


def test_broadcast_gathers_and_scatter(device):
    def body(rank, call):
        everyone = [values(r, 4) for r in RANKS]
        call(dist.broadcast, result := values(rank, 4), 2)
        assert_close(result, everyone[2])

        call(dist.all_gather_into_tensor, result := torch.empty(SIZE, 4), everyone[rank][None])
        assert_close(result, torch.stack(everyone))
        for inputs in everyone, [values(r, 2 * r) for r in RANKS]:
            call(dist.all_gather, results := [torch.empty_like(tensor) for tensor in inputs], inputs[rank])
            assert_close(results, inputs)
        pairs = [[values(r, 2), values(r, 3, 3)] for r in RANKS]
        call(dist.all_gather_coalesced, results := [[torch.empty(2), torch.empty(3, 3)] for _ in RANKS], pairs[rank])
        assert_close(results, pairs)

        call(dist.gather, everyone[rank], results := [torch.empty(4) for _ in RANKS] if rank == 1 else None, 1)
        assert_close(results, everyone if rank == 1 else None)
        # Torch 2.14 and 2.15 have the function, but pass it on neither to Gloo nor to a backend in Python.
        if hasattr(dist, "gather_single") and torch.__version__ >= "2.16":
            call(dist.gather_single, everyone[rank], result := torch.empty(SIZE * 4) if rank == 1 else None, 1)
            assert_close(result, torch.cat(everyone) if rank == 1 else None)
        call(dist.scatter, result := torch.empty(4), everyone if rank == 2 else None, 2)
        assert_close(result, everyone[rank])
        call(dist.barrier)

    in_both_modes(body, device)


def test_all_to_all(device):
    def body(rank, call):
        call(dist.all_to_all_single, result := torch.empty(6, 2), values(rank, 6, 2))
        assert_close(result, torch.cat([values(r, 6, 2).chunk(SIZE)[rank] for r in RANKS]))

        # Rank 0's blocks are all empty, and so look even to it.
        sent = [values(rank + 10 * peer, rank * peer, 2) for peer in RANKS]
        expected = [values(peer + 10 * rank, rank * peer, 2) for peer in RANKS]
        call(dist.all_to_all, results := [torch.empty_like(tensor) for tensor in expected], sent)
        assert_close(results, expected)
        rows = [rank * peer for peer in RANKS]
        call(dist.all_to_all_single, result := torch.empty(sum(rows), 2), torch.cat(sent), rows, rows)
        assert_close(result, torch.cat(expected))

    in_both_modes(body, device)


def test_calls_whose_input_is_part_of_their_output(device):
    def body(rank, call):
        whole = torch.zeros(SIZE, 4)
        call(dist.all_gather_into_tensor, whole, whole[rank : rank + 1].copy_(values(rank, 4)))
        assert_close(whole, torch.stack([values(r, 4) for r in RANKS]))
        call(dist.all_gather, list(whole), whole[0].copy_(values(rank + 5, 4)))
        assert_close(whole, torch.stack([values(r + 5, 4) for r in RANKS]))

        whole = values(rank, SIZE, 4)
        call(dist.reduce_scatter_tensor, whole[rank], whole.view(-1))
        assert_close(whole[rank], sum(values(r, SIZE, 4) for r in RANKS)[rank])
        call(dist.all_to_all_single, whole := values(rank, SIZE, 4), whole)
        assert_close(whole, torch.stack([values(r, SIZE, 4)[rank] for r in RANKS]))

        # One rank's repeated output must not spoil what it passes on to the others.
        results = [torch.empty(100_000)] * SIZE if rank == 1 else [torch.empty(100_000) for _ in RANKS]
        call(dist.all_gather, results, values(rank, 100_000))
        assert_close(results, [values(SIZE - 1 if rank == 1 else r, 100_000) for r in RANKS])

    in_both_modes(body, device)


@pytest.mark.parametrize("async_ops", [False, True])
def test_coalescing_manager(device, async_ops):
    def body(rank):
        torch.set_default_device(device)
        everyone = [[values(r, 6), values(r, 9), values(r, 3).long()] for r in RANKS]
        gathered = [tensor.new_empty(SIZE * len(tensor)) for tensor in everyone[rank]]
        scattered = [tensor.new_empty(len(tensor) // SIZE) for tensor in everyone[rank]]
        for function, outputs in (dist.all_gather_into_tensor, gathered), (dist.reduce_scatter_tensor, scattered):
            with dist._coalescing_manager(async_ops=async_ops) as manager:
                for output, input in zip(outputs, everyone[rank], strict=True):
                    function(output, input)
            manager.wait()
        assert_close(gathered, [torch.cat(column) for column in zip(*everyone, strict=True)])
        assert_close(scattered, [sum(column).chunk(SIZE)[rank] for column in zip(*everyone, strict=True)])

    with_torch(body)


def test_sends_and_receives(device):
    def body(rank):
        torch.set_default_device(device)
        following, previous = (rank + 1) % SIZE, (rank - 1) % SIZE
        sends = [dist.isend(values(rank + tag, 5), following, tag=tag) for tag in (-1, 7)]
        for tag in 7, -1:
            result = torch.empty(5)
            assert dist.recv(result, tag=tag) == previous
            assert_close(result, values(previous + tag, 5))
        assert all(send.wait() for send in sends)

        count = 3_000_000
        send = dist.P2POp(dist.isend, values(rank, count), following)
        for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, result := torch.empty(count), previous)]):
            while not work.is_completed():
                pass
        assert torch.equal(result, values(previous, count))

    with_torch(body)


def test_objects():
    def body(rank):
        everyone = [{"rank": r, "text": "x" * 1000 * r} for r in RANKS]
        dist.all_gather_object(results := [None] * SIZE, everyone[rank])
        assert results == everyone
        dist.gather_object(everyone[rank], results := [None] * SIZE if rank == 1 else None, 1)
        assert results == (everyone if rank == 1 else None)
        dist.broadcast_object_list(results := [everyone[rank], rank], 2)
        assert results == [everyone[2], 2]
        dist.scatter_object_list(results := [None], everyone if rank == 0 else None)
        assert results == [everyone[rank]]
        if rank == 0:
            dist.send_object_list(everyone, 2)
        elif rank == 2:
            assert dist.recv_object_list(results := [None] * SIZE, 0) == 0
            assert results == everyone

    with_torch(body)


def test_futures_whose_callbacks_wait_for_further_calls(device):
    def body(rank):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().then(once_more).wait()

        def once_more(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

        for _ in range(20):
            future = dist.all_reduce(torch.ones(4, device=device), async_op=True).get_future().then(again)
            assert future.wait()[0].tolist() == [SIZE**3] * 4

    with_torch(body)


def test_many_calls_can_be_waited_for_in_any_order():
    def body(rank):
        tensors = [values(rank + index, 100) for index in range(200)]
        for work in reversed([dist.all_reduce(tensor, async_op=True) for tensor in tensors]):
            work.wait()
        assert_close(tensors, [sum(values(r + index, 100) for r in RANKS) for index in range(200)])

    with_torch(body)


def test_new_groups_share_the_endpoint():
    def count_threads():
        with open("/proc/self/status") as status:
            return int(next(line for line in status if line.startswith("Threads:")).split()[1])

    def body(rank):
        threads = count_threads()
        for members, is_local in ([0, 1, 2], True), ([0, 2], False), ([1, 2], False), ([1], False), ([0, 2], False):
            group = dist.new_group(members, use_local_synchronization=is_local)
            if rank in members:
                dist.all_reduce(result := torch.tensor(10**rank), group=group)
                assert result == sum(10**member for member in members)
                dist.broadcast(result := torch.tensor(rank), members[-1], group)
                assert result == members[-1]
        eventually(lambda: count_threads() <= threads)

    with_torch(body)


def test_a_new_group_beside_gloo():
    def body(rank):
        for members in [1, 2], [0, 1, 2], [0, 2]:
            group = dist.new_group(members, backend="allhands")
            if rank in members:
                dist.all_reduce(result := torch.tensor(10**rank), group=group)
                assert result == sum(10**member for member in members)

    with_torch(body, backend="gloo")


def test_a_mixed_backend_string():
    def body(rank):
        dist.init_process_group("cpu:allhands,cuda:gloo", rank=0, world_size=1, store=dist.HashStore())
        with pytest.raises(allhands.Error):
            dist.all_reduce(torch.ones(1), ReduceOp.BXOR)

    def warned(rank):
        with pytest.warns(UserWarning, match="allhands serves all devices"):
            body(rank)

    fork(warned if _bases.Base is _bases.ProcessGroup else body, 1)


def test_options():
    def serial_sum(rank):
        everyone = torch.randn(SIZE, 10_000, generator=torch.Generator().manual_seed(1))
        return everyone[rank].clone(), everyone[0] + everyone[1] + everyone[2]

    def body(rank):
        with pytest.raises(ValueError, match=r"option algorithm .*ring"):
            dist.new_group(pg_options=allhands.Options(algorithm="fastest"))
        with pytest.raises(allhands.Error, match="ALLHANDS_REPRODUCIBLE"):
            dist.new_group(pg_options=allhands.Options(reproducible=rank == 0))

        for options, is_exact in (None, False), (allhands.Options(algorithm="auto", reproducible=True), True):
            own, expected = serial_sum(rank)
            dist.all_reduce(own, group=dist.new_group(pg_options=options))
            assert torch.equal(own, expected) == is_exact

    with_torch(body, pg_options=allhands.Options(algorithm="ring", transport="TCP", pinned_memory="8MiB"))


def test_destroy_and_initialise_again_on_one_store():
    port = free_port()

    def body(rank):
        store = dist.TCPStore("127.0.0.1", port, SIZE, rank == 0, timedelta(seconds=60))
        for round in range(4):
            dist.init_process_group("allhands", store=store, rank=rank, world_size=SIZE)
            dist.all_reduce(result := torch.tensor(round), group=dist.new_group())
            assert result == SIZE * round
            dist.destroy_process_group()

    fork(body, SIZE)


def test_calls_show_in_the_profiler():
    def body(rank):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            dist.all_reduce(torch.ones(2, 3))
            dist.reduce_scatter_tensor(torch.empty(2), torch.ones(6), async_op=True).wait()
        events = [(event.name, event.input_shapes) for event in profile.events() if event.name.startswith("allhands")]
        assert events == [("allhands:all_reduce", [[2, 3]]), ("allhands:reduce_scatter", [[6]])]
        assert all(event.time_range.elapsed_us() > 0 for event in profile.events())

    with_torch(body)


def test_an_average_of_several_tensors_for_each_rank_is_over_them_all():
    def body(rank):
        dist.group.WORLD.allreduce(results := [values(rank, 4), values(rank + SIZE, 4)], ReduceOp.AVG).wait()
        assert_close(results, [torch.stack([values(r, 4) for r in range(2 * SIZE)]).mean(0)] * 2)

    with_torch(body)


def test_a_batch_of_messages_may_include_the_caller(device):
    def body(rank):
        torch.set_default_device(device)
        for sends_first in True, False:
            results = [torch.empty(2, 3).t() if peer % 2 else torch.empty(3, 2) for peer in RANKS]
            sends = [dist.P2POp(dist.isend, values(10 * rank + peer, 3, 2), peer) for peer in RANKS]
            receives = [dist.P2POp(dist.irecv, results[peer], peer) for peer in RANKS]
            for work in dist.batch_isend_irecv(sends + receives if sends_first else receives + sends):
                work.wait()
            assert_close(results, [values(10 * peer + rank, 3, 2) for peer in RANKS])

        for tag, count in (1, 4), (2, 3), (1, 5):
            dist.isend(torch.ones(count), rank, tag=tag)
        for tag, count in (2, 3), (1, 4):
            dist.irecv(torch.empty(count), rank, tag=tag).wait()
        with pytest.raises(allhands.Error, match="sent 5 elements"):
            dist.irecv(torch.empty(4), rank, tag=1).wait()
        with pytest.raises(allhands.Error, match="has not sent to itself"):
            dist.irecv(torch.empty(4), rank, dist.new_group(timeout=timedelta(seconds=0.1))).wait()

    with_torch(body)


def test_a_sharded_tensor_can_be_gathered():
    def body(rank):
        placements = [f"rank:{peer}/cpu" for peer in RANKS]
        sharded = _shard._shard_tensor(values(0, 6, 2), _shard.sharding_spec.ChunkShardingSpec(0, placements))
        sharded.gather(0, whole := torch.empty(6, 2) if rank == 0 else None)
        assert_close(whole, values(0, 6, 2) if rank == 0 else None)

    with_torch(body)
