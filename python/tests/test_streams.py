"""Calls in the order of CUDA streams, and in graphs."""

import os
import signal
import threading
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

import allhands.torch
from allhands.torch._member import member_of
from ranks import FORK, PATIENCE_SECONDS, die, eventually


def test_calls_and_their_waits_return_while_the_stream_is_busy(on_gpus):
    def body(rank, gpu):
        summed, gathered, own = gpu.tensor([rank + 1] * 2), gpu.tensor([0] * 4), gpu.tensor([0] * 2)
        with gpu.holding():
            dist.all_reduce(summed)
            work = dist.all_gather_into_tensor(gathered, summed, async_op=True)
            assert work.get_future().done() and work.wait() and not work.is_completed()
            dist.reduce_scatter_tensor(own, gathered, async_op=True).wait()
        assert own.tolist() == [6, 6]
        eventually(work.is_completed)
        assert work.is_success() and work.get_future_result().wait() == 0

    on_gpus(body)


def test_an_asynchronous_call_holds_up_the_stream_only_once_it_is_waited_for(on_gpus):
    has_run_ahead = FORK.Event()

    def body(rank, gpu):
        tensor, other = gpu.tensor([rank + 1]), gpu.tensor([7])
        assert rank == 0 or has_run_ahead.wait(PATIENCE_SECONDS)
        time.sleep(0.2 * rank)
        work = dist.all_reduce(tensor, async_op=True)
        assert other.tolist() == [7]
        if rank == 0:
            with pytest.raises(allhands.Error, match="given to wait"):
                work.wait(timedelta(seconds=0.01))
            has_run_ahead.set()
        work.wait()
        assert tensor.tolist() == [3]

    on_gpus(body)


def test_an_asynchronous_call_follows_the_current_stream_and_leaves_it_current(on_gpus):
    def body(rank, gpu):
        tensor, other = gpu.tensor([rank + 1]), torch.cuda.Stream()
        with torch.cuda.stream(other):
            with gpu.holding():
                work = dist.all_reduce(tensor, async_op=True)
                time.sleep(0.2)
                assert torch.cuda.current_stream() == other and not work.is_completed()
            work.wait()
            assert tensor.tolist() == [3]

    on_gpus(body)


def test_the_side_stream_has_a_high_priority_if_asked(on_gpus):
    def body(rank, gpu):
        for is_high in False, True:
            group = dist.new_group(pg_options=allhands.Options(high_priority_streams=is_high))
            assert (member_of(group)._streams.sides.fork(0).priority < 0) == is_high

    on_gpus(body)


@pytest.mark.parametrize("stream_ordered", [False, True])
def test_a_blocking_allreduce_has_its_op_and_is_counted_once(on_gpus, stream_ordered):
    def body(rank, gpu):
        count_calls = member_of(dist.group.WORLD)._get_sequence_number_for_group
        first = count_calls()
        expected = {"SUM": 9, "PRODUCT": 18, "MIN": 3, "MAX": 6, "BAND": 2, "BOR": 7, "BXOR": 5}
        for name, result in expected.items():
            dist.all_reduce(tensor := gpu.tensor([3 * (rank + 1)]), getattr(dist.ReduceOp, name))
            assert tensor.tolist() == [result]
        assert count_calls() == first + len(expected)

    on_gpus(body, stream_ordered)


def test_a_future_orders_those_who_wait_for_it(on_gpus):
    def body(rank, gpu):
        time.sleep(0.2 * rank)
        (tensor,) = dist.all_reduce(gpu.tensor([rank + 1]), async_op=True).get_future().wait()
        assert tensor.tolist() == [3]

    on_gpus(body)


def test_a_call_through_the_memory_of_a_shared_device_is_asynchronous_too(on_gpus):
    has_run_ahead = FORK.Event()

    def device_calls():
        return allhands.torch.group_of().stats().cache["device_calls"]

    def body(rank, gpu):
        tensors = [gpu.tensor([rank + 1] * 2**20) for _ in range(3)]
        other, is_ready = gpu.tensor([7]), gpu.tensor([0])
        with torch.inference_mode():
            while is_ready.tolist() != [2]:
                dist.all_reduce(tensors[0], async_op=True).wait()
                dist.all_reduce(is_ready := gpu.tensor([int(device_calls() > 0)]))
        assert rank == 0 or has_run_ahead.wait(PATIENCE_SECONDS)
        first, second = (dist.all_reduce(tensor, async_op=True) for tensor in tensors[1:])
        assert other.tolist() == [7]
        has_run_ahead.set()
        first.wait()
        assert set(tensors[1].tolist()) == set(second.get_future().wait()[0].tolist()) == {3}
        assert member_of(dist.group.WORLD)._streams.sides._calls[-1].call._takes_turns

    on_gpus(body)


def test_a_late_wait_is_not_for_the_call_that_has_its_event_by_then(on_gpus):
    has_run_ahead = FORK.Event()

    def body(rank, gpu):
        tensors = [gpu.tensor([rank + 1]) for _ in range(5)]
        first = dist.all_reduce(tensors[0], async_op=True)
        eventually(first.is_completed)
        assert rank == 0 or has_run_ahead.wait(PATIENCE_SECONDS)
        later = [dist.all_reduce(tensor, async_op=True) for tensor in tensors[1:]]
        assert first.wait() and first.is_completed() and tensors[0].tolist() == [3]
        has_run_ahead.set()
        assert later[-1].wait() and tensors[-1].tolist() == [3]

    on_gpus(body)


def test_a_copy_waits_for_no_call_on_other_memory(on_gpus):
    def body(rank, gpu):
        tensor, message = gpu.tensor([1]), gpu.tensor([rank] * 4)
        work = dist.all_reduce(tensor, async_op=True) if rank == 0 else None
        dist.send(message[::2], 1) if rank == 0 else dist.recv(message[:2], 0)
        (work or dist.all_reduce(tensor, async_op=True)).wait()
        assert (tensor.tolist(), message.tolist()) == ([2], [0, 0, rank, rank])

    on_gpus(body)


@pytest.mark.parametrize("async_op", [False, True])
def test_copies_of_strided_tensors_keep_their_place_among_the_calls(on_gpus, async_op):
    def body(rank, gpu):
        tensor = gpu.tensor([rank + 1] * 4)
        time.sleep(0.2 * rank)
        dist.all_reduce(tensor, async_op=True)
        dist.all_reduce(tensor[::2], async_op=async_op)
        dist.all_reduce(tensor, async_op=True).wait()
        assert tensor.tolist() == [12, 6, 12, 6]

    on_gpus(body)


def test_a_tensor_is_kept_until_its_call_is_waited_for_and_no_longer(on_gpus):
    def body(rank, gpu):
        # These are storages of their own on memory that stays, since the stand-in's is not freed in a stream's order.
        memory, other = gpu.tensor([1, 1]), torch.cuda.Stream()
        tensors = [torch.from_dlpack(part) for part in memory.split(1)]
        started, blocking = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
        with gpu.holding():
            dist.all_reduce(tensors.pop())
            work = dist.all_reduce(tensors[0], async_op=True)
            tensors[0].set_()
            with torch.cuda.stream(other):
                work.wait()
            assert blocking.expired() and not started.expired()
            work.wait()
            assert started.expired()
        assert memory.tolist() == [2, 2]

    on_gpus(body)


def test_a_call_that_must_be_staged_is_still_asynchronous(on_gpus):
    def body(rank, gpu):
        tensor, message = gpu.tensor([rank + 1]), gpu.tensor([5 * rank])
        if rank == 0:
            works = [dist.irecv(message), dist.all_reduce(tensor, async_op=True)]
            assert not works[1].get_future().done()
            dist.send(gpu.tensor([0]), 1)
        else:
            dist.recv(gpu.tensor([0]), 0)
            works = [dist.isend(message, 0), dist.all_reduce(tensor, async_op=True)]
        assert all(work.wait() for work in works) and (tensor.tolist(), message.tolist()) == ([3], [5])

    on_gpus(body)


def test_a_failure_is_raised_by_check_and_by_the_next_call(on_gpus):
    has_queued = FORK.Event()

    def body(rank, gpu):
        if rank == 1:
            has_queued.wait(PATIENCE_SECONDS)
            die()
        tensor = gpu.tensor([1])
        work = dist.all_reduce(tensor, async_op=True)
        dist.all_reduce(tensor)
        has_queued.set()
        for call in allhands.torch.check, partial(dist.all_reduce, tensor), partial(work.wait, timedelta(seconds=60)):
            with pytest.raises(allhands.Error) as caught:
                call()
            assert (caught.value.kind, caught.value.ranks) == ("died", (1,))

    on_gpus(body, killed=[1])


def test_check_covers_subgroups(on_gpus):
    def body(rank, gpu):
        dist.all_reduce(_tensor := gpu.tensor([1] * (rank + 1)), group=dist.new_group())
        with pytest.raises(allhands.Error, match="differs"):
            allhands.torch.check()
        allhands.torch.check(dist.group.WORLD)

    on_gpus(body)


def test_destroying_a_group_warns_of_a_failure_that_the_program_has_not_seen(on_gpus):
    def body(rank, gpu):
        tensor = gpu.tensor([1] * (rank + 1))
        with gpu.holding():
            work = dist.all_reduce(tensor, async_op=True)
            work.wait()
        eventually(work.is_completed)
        with pytest.warns(RuntimeWarning, match="differs"):
            dist.destroy_process_group()

    on_gpus(body)


def test_ctrl_c_leaves_alone_the_calls_behind_a_busy_stream(on_gpus):
    def body(rank, gpu):
        tensor = gpu.tensor([1])
        with gpu.holding():
            dist.all_reduce(tensor)
            with pytest.raises(KeyboardInterrupt):
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(PATIENCE_SECONDS)
            time.sleep(1.5)
        allhands.torch.check()
        assert tensor.tolist() == [2]

    on_gpus(body)


def test_ctrl_c_frees_a_thread_that_waits_for_the_device(on_gpus):
    has_ended = FORK.Event()

    def body(rank, gpu):
        if rank == 1:
            assert has_ended.wait(PATIENCE_SECONDS)
            return
        dist.all_reduce(tensor := gpu.tensor([1]))
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            tensor.tolist()
        with pytest.raises(allhands.Error, match="interrupted"):
            allhands.torch.check()
        has_ended.set()

    on_gpus(body)


@pytest.mark.parametrize("stream_ordered", [False, True])
def test_a_graph_is_replayed_on_new_data_among_ordinary_calls_and_after_its_group_has_gone(on_gpus, stream_ordered):
    def body(rank, gpu):
        hidden, output, other = gpu.tensor([0]), gpu.tensor([0, 0]), gpu.tensor([1])

        def step():
            dist.all_reduce(hidden)
            dist.all_gather_into_tensor(output, hidden, async_op=True).wait()

        replay = gpu.capture(step)
        for number in range(20):
            hidden.copy_(gpu.tensor([number + rank]))
            replay()
            dist.all_reduce(other)
            assert output.tolist() == [2 * number + 1] * 2
        assert other.tolist() == [2**20]
        time.sleep(0.2 * rank)
        replay()
        dist.destroy_process_group()
        assert output.tolist() == [78] * 2
        replay()
        torch.cuda.synchronize()

    on_gpus(body, stream_ordered)


def test_the_call_after_a_failed_replay_raises(on_gpus):
    def body(rank, gpu):
        tensor = gpu.tensor([1] * (rank + 1))
        gpu.capture(partial(dist.all_reduce, tensor))()
        torch.cuda.synchronize()
        with pytest.raises(allhands.Error, match="differs"):
            dist.all_reduce(tensor[:1])

    on_gpus(body)


def test_an_abort_ends_a_replay(on_gpus):
    is_replaying = FORK.Event()

    def body(rank, gpu):
        tensor = gpu.tensor([1])
        replay = gpu.capture(partial(dist.all_reduce, tensor))
        if rank == 0:
            replay()
            is_replaying.set()
        else:
            is_replaying.wait(PATIENCE_SECONDS)
            dist.group.WORLD.abort()
        with pytest.raises(allhands.Error, match="called abort"):
            allhands.torch.check()

    on_gpus(body)
