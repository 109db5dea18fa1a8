"""Calls on the same memory take effect in the order they were made, and that memory stays, with no wait between."""

import gc
import itertools
import random
import sys
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from allhands.torch import _side_streams
from allhands.torch._tensors import span
from allhands.torch._writers import LastWriters
from ranks import FORK, with_torch

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def reduced(tensor, *arguments, **mode):
    return dist.all_reduce(tensor, *arguments, **mode), tensor


def gathered(tensor, **mode):
    output = tensor.new_empty(2 * len(tensor))
    return dist.all_gather_into_tensor(output, tensor, **mode), output


def scaled_by(factor, **mode):
    return reduced(torch.ones_like(factor), dist._make_nccl_premul_sum(factor), **mode)


# Each reads `t`, which an earlier call is about to make 3, and gives the value that all its output must then have.
READERS = {
    "view": (6, lambda t, **mode: reduced(t[::2], **mode)),
    "scaled": (3, lambda t, **mode: reduced(t, dist._make_nccl_premul_sum(0.5), **mode)),
    "factor": (6, lambda t, **mode: scaled_by(t[:1], **mode)),
    "input": (3, lambda t, **mode: gathered(t[::2], **mode)),
    "root": (3, lambda t, **mode: (dist.broadcast(t[::2], 0, **mode), t)),
    "overlap": (3, lambda t, **mode: (dist.all_to_all_single(t, t, **mode), t)),
    "other storage": (6, lambda t, **mode: reduced(torch.from_dlpack(t)[::2], **mode)),
    "several": (12, lambda t, **_: (dist.group.WORLD.allreduce([t[:2], t[2:]]), t)),
    "sparse": (6, lambda t, **mode: reduced(torch.sparse_coo_tensor([range(4)], t, device=t.device), **mode)),
}


@pytest.mark.parametrize("async_op", [False, True])
def test_a_copy_of_an_input_comes_after_the_earlier_calls_on_its_memory(device, async_op):
    def body(rank):
        for name, (expected, read) in READERS.items():
            tensor = torch.full((4,), rank + 1.0, device=device)
            time.sleep(0.1 * rank)
            dist.all_reduce(tensor, async_op=True)
            work, output = read(tensor, async_op=async_op)
            assert work is None or work.wait()
            assert output.to_dense().unique().tolist() == [expected], name

    with_torch(body, 2)


def test_random_calls_on_views_of_one_buffer_give_what_blocking_ones_do():
    def play(rank, async_op):
        choices, buffer = random.Random(1), torch.arange(64.0, dtype=torch.float64) + rank
        for step in range(300):
            time.sleep(0.02 if step % 50 == 0 and rank == 1 else 0)
            start, stride = choices.randrange(48), choices.choice([1, 1, 2, 3])
            view, other = buffer[start::stride][:4], buffer[choices.randrange(48) :: choices.choice([1, 2])][:8]
            match choices.randrange(3):
                case 0:
                    dist.all_reduce(view, dist._make_nccl_premul_sum(0.25 + rank / 2), async_op=async_op)
                case 1:
                    dist.all_gather_into_tensor(other, view, async_op=async_op)
                case 2:
                    dist.reduce_scatter_tensor(view, other, dist.ReduceOp.AVG, async_op=async_op)
        dist.barrier(async_op=True).wait()
        return buffer

    with_torch(lambda rank: assert_close(play(rank, True), play(rank, False), atol=0, rtol=0), 2)


def test_many_pending_calls_on_views_neither_wait_for_each_other_nor_cost_more_each():
    def python_calls_to_start(views):
        count = 0

        def note(*_):
            nonlocal count
            count += 1

        sys.setprofile(note)
        for view in views:
            dist.all_reduce(view, async_op=True)
        sys.setprofile(None)
        return count

    def body(rank):
        views = [block.t() for block in torch.ones(600, 2, 2)]
        if rank == 1:
            assert all_are_started.wait(60)
        first, _, last = (python_calls_to_start(part) for part in (views[:100], views[100:500], views[500:]))
        all_are_started.set()
        dist.barrier()
        assert torch.stack(views).unique().tolist() == [2]
        assert rank == 1 or last < 1.2 * first

    all_are_started = FORK.Event()
    with_torch(body, 2)


def test_the_map_of_last_writers_agrees_with_a_list():
    choices, writers, expected = random.Random(2), LastWriters(), [-1] * 60
    for number in range(500):
        start, end = sorted(choices.choices(range(61), k=2))
        assert writers.last((start, end)) == max(expected[start:end], default=-1)
        end = min(end, start + 9)
        writers.add([(start, end)], number)
        expected[start:end] = [number] * (end - start)


def test_a_signal_handler_may_make_side_calls_at_any_point_of_another(monkeypatch):
    """A handler can run wherever a function is entered or has returned, and so can a profiler."""
    waited_for = []

    class Event(SimpleNamespace):
        def wait(self, stream):
            waited_for.append(self)

    def start(tensor):
        call = SimpleNamespace(_takes_turns=False, is_done=lambda: tensor is ended)
        return sides.add(0, call, [tensor])

    def make_calls(own):
        sides.await_writes(running)
        start(own)

    def interrupt(frame, event, argument):
        if event != "c_call" and next(points) == point:
            make_calls(handlers)

    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(_side_streams, "current_stream", lambda device: None)
    ended, running, programs, handlers = torch.ones(4, 2)
    for point in itertools.count():
        sides, points = _side_streams.SideStreams(False), itertools.count()
        sides._sides[0] = SimpleNamespace(stream=None, spare_events=[], record=lambda stream: Event())
        first = start(torch.ones(1))
        start(ended), start(running)
        first.call.is_done = lambda: True
        sys.setprofile(interrupt)
        make_calls(programs)
        sys.setprofile(None)
        was_interrupted = next(points) > point
        for tensor in [running, programs, handlers][: 2 + was_interrupted]:
            (writer,) = (call for call in sides._calls if call.written == [span(tensor)])
            waited_for.clear()
            sides.await_writes(tensor)
            assert len(waited_for) == 1 and waited_for[0] is writer._end, point
        if not was_interrupted:
            break
    assert point > 30


@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_a_call_keeps_the_memory_that_its_tensor_had(device, step):
    def give_data(tensor):
        tensor.data = torch.zeros_like(tensor)

    def body(rank):
        for part_from_memory in give_data, lambda tensor: tensor.set_(torch.zeros_like(tensor)):
            # The C library gives blocks this large back to the system, so that a write after the free is a crash.
            tensor = torch.full((40 << 20,), rank + 1, dtype=torch.uint8, device=device)[::step].detach()
            if rank == 0:
                work = dist.all_reduce(tensor, async_op=True)
                part_from_memory(tensor)
                gc.collect()
                dist.send(torch.ones(1), 1)
                work.wait()
            else:
                dist.recv(torch.ones(1), 0)
                dist.all_reduce(tensor)
            assert (tensor.min(), tensor.max()) == (3 * rank, 3 * rank)

    with_torch(body, 2)


@pytest.mark.parametrize("async_op", [False, True])
def test_wait_tensor_finds_an_eager_call(async_op):
    def body(rank):
        with dist._functional_collectives.allow_inflight_collective_as_graph_input_ctx():
            time.sleep(0.2 * rank)
            dist.all_reduce(tensor := torch.ones(4), async_op=async_op)
            assert torch.ops._c10d_functional.wait_tensor(tensor).tolist() == [2] * 4
            assert torch._C._distributed_c10d._get_work_registry_size() == 0

    with_torch(body, 2)
