"""Large calls borrow torch's OpenMP threads, unless the process is a fork that has lost them."""

import os

import pytest

from ranks import PYTHON, run

PROGRAM = """if True:
    import os, pathlib, signal, time, torch, torch.distributed as dist, allhands.torch

    def helpers_after_a_large_call(expected, group=None):
        process_group = allhands.torch.process_group(dist.HashStore(), 0, 1)
        output = bytearray(len(data))
        (group or allhands.torch.group_of(process_group)).all_gather(data, output)
        assert output == data
        # A thread names itself once it runs.
        for _ in range(300):
            time.sleep(0.1)
            try:
                names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
            except OSError:  # A thread has ended meanwhile.
                continue
            if (helpers := sum(name.startswith("allhands-pool") for name in names)) >= expected:
                break
        return helpers

    data = bytearray(os.urandom(4 << 20))
    torch.set_num_threads(2)
    torch.ones(1 << 22).sum()
    print("parent", helpers_after_a_large_call(0), flush=True)
    if os.fork() == 0:
        signal.alarm(60)
        print("child", helpers_after_a_large_call(1), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
    print("without the backend", helpers_after_a_large_call(1, allhands.connect(0, 1, "127.0.0.1:29500")))
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_large_call_borrows_torchs_threads_and_a_fork_starts_its_own():
    output = run(PYTHON, "-c", PROGRAM, ALLHANDS_THREADS="2")
    assert "parent 0" in output
    assert "child 1" in output
    assert "without the backend 1" in output
