"""The library's failures, as a torch program meets them."""

import contextlib
import ctypes
import gc
import json
import os
import pickle
import signal
import threading
import time
import unittest.mock
import warnings
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import allhands.torch
from allhands.torch._work import _CAN_FAIL_FUTURES
from ranks import FORK, die, eventually, fork, with_gloo_replaced, with_torch

WAITS = {
    "blocking": lambda: dist.all_reduce(torch.ones(4)),
    "work": lambda: dist.all_reduce(torch.ones(4), async_op=True).wait(),
    "future": lambda: dist.all_reduce(torch.ones(4), async_op=True).get_future().wait(),
    "receive": lambda: dist.recv(torch.ones(4), 1),
    "new_group": lambda: dist.new_group(),
}


def failure(call, kind, ranks, text):
    with pytest.raises(dist.DistBackendError, match=text) as raised:
        call()
    assert isinstance(raised.value, allhands.Error)
    assert (raised.value.kind, raised.value.ranks) == (kind, ranks)
    return raised.value


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def press_ctrl_c_soon():
    """Returns a list that gets the time at which it was pressed."""
    pressed = []
    threading.Timer(0.3, lambda: (pressed.append(time.monotonic()), press_ctrl_c())).start()
    return pressed


def during_the_next_call(action):
    """Starts a thread that runs `action` once a call on the default group has begun, however long that takes."""
    group = allhands.torch.group_of()

    def is_in_a_call():
        record = json.loads(group.flight_record())
        return any(call["state"] == "running" for call in record["collectives"] + record["messages"])

    def act():
        eventually(is_in_a_call)
        # The caller of a started call has yet to reach its wait.
        time.sleep(0.2)
        action()

    (thread := threading.Thread(target=act)).start()
    return thread


@pytest.mark.parametrize("wait", WAITS)
def test_a_dead_rank_is_named(wait):
    def body(rank):
        everyone_is_in.wait()
        if rank == 1:
            time.sleep(0.1)
            die()
        text = r"rank 1 \(.*, pid \d+\) closed its connection"
        if wait == "future" and not _CAN_FAIL_FUTURES:
            with pytest.raises(RuntimeError, match=text):
                WAITS[wait]()
        else:
            error = failure(WAITS[wait], "died", (1,), text)
            assert vars(pickle.loads(pickle.dumps(error))) == vars(error)

    everyone_is_in = FORK.Barrier(3)
    with_torch(body, killed=[1])


def test_ddp_raises_when_a_rank_dies():
    def body(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        loss = model(torch.ones(4)).sum()
        everyone_is_in.wait()
        if rank == 1:
            time.sleep(0.1)
            die()
        failure(loss.backward, "died", (1,), r"rank 1 \(.*\) closed its connection")

    everyone_is_in = FORK.Barrier(3)
    with_torch(body, killed=[1])


def test_a_failed_work_says_so():
    def body(rank):
        work = dist.all_reduce(torch.ones(1 + rank), async_op=True)
        eventually(work.is_completed)
        assert not work.is_success()
        assert repr(work.exception()) == repr(failure(work.wait, "mismatch", (0, 1), "differs"))
        assert work.get_future_result().wait() == 2

    with_torch(body, 2)


def test_calls_that_differ_show_both_sides():
    def body(rank):
        tensor = torch.ones(4, dtype=[torch.float32, torch.int32][rank])
        failure(
            lambda: dist.all_reduce(tensor), "mismatch", (0, 1), "rank 0 called .*4 x f32.* rank 1 called .*4 x i32"
        )

    with_torch(body, 2)


def test_a_message_that_is_too_short_is_an_error():
    def body(rank):
        if rank == 0:
            dist.send(torch.ones(3), 1)
        else:
            failure(lambda: dist.recv(torch.ones(4), 0), "mismatch", (0, 1), "sent 3 elements, but rank 1 expected 4")

    with_torch(body, 2)


def test_timeouts_name_the_absent():
    def body(rank):
        brief, patient = dist.new_group(timeout=timedelta(seconds=0.3)), dist.new_group()
        if rank == 0:
            failure(
                lambda: dist.all_reduce(torch.ones(1), group=brief), "timeout", (1, 2), "ranks 1, 2 have not called"
            )
        dist.barrier()
        if rank != 1:
            timeout = timedelta(seconds=1)
            failure(lambda: patient.monitored_barrier(timeout), "timeout", (1,), "Rank 1 failed to pass monitored")
        dist.barrier()

    with_torch(body)


def test_a_wait_that_times_out_leaves_the_call_going():
    def body(rank):
        tensor = torch.tensor(rank)
        if rank == 0:
            work = dist.irecv(tensor, 1)
            failure(lambda: work.wait(timedelta(seconds=0.05)), "timeout", (), "0.05 s")
        dist.barrier()
        work.wait() if rank == 0 else dist.send(tensor, 0)
        assert tensor == 1

    with_torch(body, 2)


def test_a_receive_that_nobody_waits_for_has_no_timeout():
    def body(rank):
        group, view = dist.new_group(timeout=timedelta(seconds=0.3)), torch.zeros(2, 2).t()
        if rank == 0:
            dist.irecv(view, 1, group)
            eventually(view.all)
        else:
            time.sleep(1.5)
            dist.isend(torch.ones(2, 2), 0, group).wait(timedelta(seconds=60))

    with_torch(body, 2)


def test_a_rank_that_left_is_named():
    def body(rank):
        if rank == 0:
            failure(dist.barrier, "left", (1,), "rank 1 .* left")

    with_torch(body, 2)


def test_abort_from_another_thread_unblocks_every_rank():
    def body(rank):
        everyone_is_in.wait()
        if rank == 0:
            aborter = during_the_next_call(dist.distributed_c10d._abort_process_group)
        failure(lambda: dist.recv(torch.ones(1), 1 - rank), "aborted", (0,), "rank 0 .* aborted")
        if rank == 0:
            aborter.join()

    everyone_is_in = FORK.Barrier(2)
    with_torch(body, 2)


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_interrupts_a_wait(wait):
    def body(rank):
        if rank == 1:
            return is_over.wait(60)
        pressed = press_ctrl_c_soon()
        with pytest.raises(KeyboardInterrupt):
            try:
                WAITS[wait]()
            except RuntimeError:
                time.sleep(1)  # A future fails first, and Python raises the interrupt on top.
        print(f"interrupted after {time.monotonic() - pressed[0]:.2f} s", flush=True)
        assert time.monotonic() - pressed[0] < 10
        is_over.set()

    is_over = FORK.Event()
    with_torch(body, 2)


def test_ctrl_c_interrupts_set_up():
    def body(rank):
        pressed = press_ctrl_c_soon()
        with pytest.raises(KeyboardInterrupt):
            dist.init_process_group("allhands", store=dist.HashStore(), rank=0, world_size=2)
        print(f"interrupted after {time.monotonic() - pressed[0]:.2f} s", flush=True)
        assert time.monotonic() - pressed[0] < 10

    fork(body, 1)


@pytest.mark.parametrize("wait", ["blocking", "future"])
def test_a_handler_that_does_not_raise_leaves_the_call_alone(wait):
    def body(rank):
        signals = []
        if rank == 0:
            signal.signal(signal.SIGINT, lambda *_: signals.append(1))
            press_ctrl_c_soon()
        else:
            time.sleep(0.8)
        WAITS[wait]()
        eventually(lambda: rank == 1 or signals)

    with_torch(body, 2)


def test_a_handler_may_destroy_the_group_in_the_middle_of_a_call():
    def leave(*_):
        dist.destroy_process_group()
        raise SystemExit

    def body(rank):
        everyone_is_in.wait()
        if rank == 1:
            return failure(lambda: dist.recv(torch.ones(1), 0), "aborted", (0,), "signal handler").kind
        signal.signal(signal.SIGINT, leave)
        during_the_next_call(press_ctrl_c)
        with pytest.raises(SystemExit):
            dist.barrier()

    everyone_is_in = FORK.Barrier(2)
    with_torch(body, 2)


@pytest.mark.parametrize("wait", ["blocking", "view", "work", "receive"])
def test_a_handler_may_make_calls_in_the_middle_of_a_wait(wait):
    """As a checkpoint on a scheduler's warning does. The interrupted call keeps its place."""

    def checkpoint(*_):
        is_in_handler.set()
        dist.barrier()
        dist.all_reduce(steps)
        # That would cancel a receive whose message is still on its way.
        if wait != "receive":
            dist.destroy_process_group()

    def body(rank):
        tensor = torch.ones(2, 2).t() if wait == "view" else torch.ones(2, 2)
        if rank == 0:
            signal.signal(signal.SIGINT, checkpoint)
            during_the_next_call(press_ctrl_c)
        else:
            assert is_in_handler.wait(60)
        if wait == "receive":
            dist.send(2 * tensor, 0) if rank else dist.recv(tensor, 1)
        elif work := dist.all_reduce(tensor, async_op=wait == "work"):
            work.wait()
        if rank == 1:
            checkpoint()
        assert steps == 10
        assert rank == 1 or tensor.unique().tolist() == [2]

    is_in_handler, steps = FORK.Event(), torch.tensor(5)
    with_torch(body, 2)


@pytest.mark.parametrize("strided", ["interrupted", "in_handler"])
def test_a_handlers_copies_come_after_the_call_that_it_interrupted(strided):
    def checkpoint(*_):
        is_in_handler.set()
        dist.all_reduce(tensor.t() if strided == "in_handler" else tensor)

    def body(rank):
        if rank == 0:
            signal.signal(signal.SIGINT, checkpoint)
            during_the_next_call(press_ctrl_c)
        else:
            assert is_in_handler.wait(60)
        dist.all_reduce(tensor.t() if strided == "interrupted" else tensor)
        if rank == 1:
            checkpoint()
        assert tensor.unique().tolist() == [4]

    is_in_handler, tensor = FORK.Event(), torch.ones(2, 2)
    with_torch(body, 2)


def test_a_handler_that_only_sends_may_destroy_its_group():
    def leave(*_):
        is_in_handler.set()
        dist.send(torch.ones(1), 1)
        dist.destroy_process_group()

    def body(rank):
        if rank == 0:
            signal.signal(signal.SIGINT, leave)
            during_the_next_call(press_ctrl_c)
        else:
            assert is_in_handler.wait(60)
            time.sleep(0.5)
            dist.recv(torch.zeros(1), 0)
        dist.all_reduce(total := torch.ones(1))
        assert total == 2

    is_in_handler = FORK.Event()
    with_torch(body, 2)


@pytest.mark.parametrize("is_strided", [False, True])
def test_in_gloos_place_a_handlers_exception_follows_the_call(is_strided):
    def preempt(*_):
        is_in_handler.set()
        raise InterruptedError

    def body(rank):
        total = torch.ones(2, 2).t() if is_strided else torch.ones(2, 2)
        if rank == 0:
            signal.signal(signal.SIGINT, preempt)
            during_the_next_call(press_ctrl_c)
            with pytest.raises(InterruptedError):
                dist.all_reduce(total)
        else:
            assert is_in_handler.wait(60)
            dist.all_reduce(total)
        assert total.unique().tolist() == [2]
        dist.all_reduce(total)
        assert total.unique().tolist() == [4]

    is_in_handler = FORK.Event()
    with_gloo_replaced(body)


def test_a_future_completes_when_no_more_threads_can_be_started():
    def body(rank):
        assert rank == 0 or is_limited.wait(60)
        future = dist.barrier(async_op=True).get_future()
        with unittest.mock.patch("threading.Thread.start", side_effect=RuntimeError("can't start new thread")):
            is_limited.set()
            future.wait()

    is_limited = FORK.Event()
    with_torch(body, 2)


def test_a_failed_backward_pass_does_not_keep_its_model():
    """Its hooks would fire beside those of the wrapper that a recovered job makes."""

    def train():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        models.append(weakref.ref(model))
        if dist.get_rank() == 1:
            dist.recv(torch.zeros(1), 0)
            die()
        loss = model(torch.ones(2))
        dist.send(torch.zeros(1), 1)
        loss.backward()

    def body(rank):
        gc.disable()
        with contextlib.suppress(RuntimeError):
            train()
        with warnings.catch_warnings(action="ignore"):
            dist.destroy_process_group()
        eventually(lambda: models[0]() is None)

    models = []
    with_torch(body, 2, killed=[1])


def test_a_rank_that_holds_the_interpreter_lock_still_does_its_part():
    def body(rank):
        tensor = torch.ones(1 << 20)
        if rank == 0:
            work = dist.all_reduce(tensor, async_op=True)
            os.write(started[1], b"x")
            ctypes.PyDLL(None).read(finished[0], ctypes.create_string_buffer(1), 1)  # PyDLL keeps the lock.
            work.wait()
        else:
            os.read(started[0], 1)
            dist.all_reduce(tensor)
            os.write(finished[1], b"x")
        assert tensor.unique().tolist() == [2]

    started, finished = os.pipe(), os.pipe()
    with_torch(body, 2)


def test_data_loader_workers_are_harmless():
    def check_worker(_):
        failure(dist.barrier, "forked", (), "forked")

    def body(rank):
        for _ in range(2):
            for batch in torch.utils.data.DataLoader(torch.arange(4.0), num_workers=2, worker_init_fn=check_worker):
                total = dist.all_reduce(batch.clone(), async_op=True).get_future().wait()[0]
                assert total == 2 * batch

    with_torch(body, 2)
