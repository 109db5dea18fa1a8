"""Counters, flight records and the timeline, on a group and through torch."""

import json
import signal
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import allhands
from ranks import FORK, eventually, with_group, with_torch


def test_counters():
    def body(group):
        group.all_reduce(np.ones(100, np.float32))
        stats = group.stats()
        totals = stats.calls["all_reduce"]
        assert (totals.calls, totals.bytes, stats.calls["send"].calls) == (1, 400, 0)
        assert totals.time >= totals.waited
        assert (len(stats.waited_for), stats.waiting_for, stats.cache["misses"]) == (3, [], 2)
        assert "400 B" in str(stats)

    with_group(body, timing=True)


def test_a_signal_handler_can_read_the_record_of_a_stuck_call():
    was_read = FORK.Event()

    def body(group):
        records = []

        def handler(*_):
            records.append(json.loads(group.flight_record()))
            if group.stats().waiting_for == records[-1]["waiting_for"] == [1]:
                signal.setitimer(signal.ITIMER_REAL, 0)
                was_read.set()

        if group.rank == 0:
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
            group.barrier()
            assert records[-1]["collectives"][-1]["state"] == "running"
        else:
            assert was_read.wait(60)
            group.barrier()

    with_group(body, size=2)


def test_a_slow_rank_of_torch_stands_out_and_all_groups_share_one_timeline(tmp_path):
    def body(rank):
        other = dist.new_group(group_desc="gradients")
        for step in range(3):
            time.sleep(0.5 if rank == 2 else 0)
            if work := dist.all_reduce(torch.ones(300), group=other, async_op=step > 0):
                work.wait()
        assert allhands.torch.group_of().stats().calls["all_reduce"].calls == 0
        return allhands.torch.group_of(other).delays()

    for delays in with_torch(body, 4, pg_options=allhands.Options(algorithm="ring", timeline=tmp_path)):
        assert [seconds > 0.75 for seconds in delays] == [False, False, True, False]
    (file,) = tmp_path.iterdir()
    events = json.loads(file.read_text())
    assert {event["pid"] for event in events if event.get("name") == "all_reduce"} == {0, 1, 2, 3}
    assert len({event["args"]["name"] for event in events if event.get("name") == "thread_name"}) == 2


def test_a_failure_in_torch_writes_the_records(tmp_path):
    def body(rank):
        with pytest.raises(allhands.Error):
            dist.all_reduce(torch.ones(1 + rank))

    with_torch(body, 2, pg_options=allhands.Options(flight_recorder=tmp_path))
    records = [json.loads(file.read_text()) for file in sorted(tmp_path.iterdir())]
    assert [(record["rank"], record["error"]["kind"]) for record in records] == [(0, "Mismatch"), (1, "Mismatch")]


def test_a_group_of_another_backend_is_refused():
    def body(rank):
        with pytest.raises(ValueError, match="does not use allhands"):
            allhands.torch.group_of()

    with_torch(body, 1, backend="gloo")


@pytest.mark.skipif(torch.__version__ < "2.16", reason="torch cannot follow a call's end")
def test_the_flight_recorder_of_torch_tells_finished_calls_from_unfinished_ones():
    def states():
        record = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(backend="allhands"))
        return [entry["state"] for entry in record["entries"]]

    def body(rank):
        dist.all_reduce(torch.ones(2))
        dist.all_reduce(torch.ones(2), async_op=True).wait()
        dist.recv(torch.ones(2), 0) if rank else dist.send(torch.ones(2), 1)
        assert rank == 0 or was_read.wait(60)
        dist.all_reduce(torch.ones(2), async_op=True)
        eventually(lambda: rank == 1 or states() == ["completed"] * 3 + ["scheduled"])
        was_read.set()
        eventually(lambda: states() == ["completed"] * 4)

    was_read = FORK.Event()
    with_torch(body, 2)


def test_the_group_is_found_inside_the_debugging_wrapper():
    def body(rank):
        dist.all_reduce(total := torch.ones(2), group=(other := dist.new_group()))
        assert (total.tolist(), allhands.torch.group_of(other).stats().calls["all_reduce"].calls) == ([2, 2], 1)

    with_torch(body, 2, prepare=lambda: dist.set_debug_level(dist.DebugLevel.DETAIL))
