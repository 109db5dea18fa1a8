"""What needs an interpreter of its own: imports, launchers, exit, the example and torch's own suite."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from allhands.torch import _bases

HERE = Path(__file__).parent
PYTHON = sys.executable


def run(*command, **environment):
    command = [str(word) for word in command]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env={**os.environ, **environment})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_command_starts_ranks_that_need_no_torch():
    program = """if True:
        import sys
        sys.modules["torch"] = None
        import array, allhands
        world = allhands.from_env()
        world.all_reduce(total := array.array("f", [world.rank + 1]))
        print("total", total[0])
    """
    command = Path(PYTHON).with_name("allhands")
    assert run(command, "run", "--ranks", 2, "--", PYTHON, "-c", program).count("total 3.0") == 2
    assert '"wrong":0' in run(command, "bench", "all_reduce", "--ranks", 2, "--sizes", 8, "--json").replace(" ", "")


def test_exit_without_destroy_gives_status_0():
    assert run(PYTHON, HERE / "exits.py", os.environ.get("ALLHANDS_TEST_EXITS", 8)).endswith("all gave status 0\n")


def test_a_thread_can_close_a_group_while_exit_waits_to_close_another():
    """Rank 0 cannot finish closing until rank 1 joins its broadcast, which that does only after the thread's close."""
    program = """if True:
        import array, atexit, faulthandler, threading, time, allhands
        faulthandler.dump_traceback_later(60, exit=True)
        world = allhands.from_env()
        spare, last = world.subgroup([0, 1]), world.subgroup([0, 1])
        if world.rank == 1:
            world.barrier()
            last.broadcast(array.array("b", [0]))
        else:
            def close_during_exit():
                is_exiting.wait()
                time.sleep(0.5)
                spare.close()
                print("closed", flush=True)
                world.barrier()
            is_exiting = threading.Event()
            atexit.register(is_exiting.set)
            threading.Thread(target=close_during_exit, daemon=True).start()
            last.broadcast(array.array("b", [1]))
    """
    assert "closed" in run(Path(PYTHON).with_name("allhands"), "run", "--ranks", 2, "--", PYTHON, "-c", program)


def test_the_example_reaches_the_accuracy_of_gloo(device):
    """It runs under torchrun."""
    launch = PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"
    example = HERE.parents[1] / "examples" / "digits.py"
    output = run(*launch, "--rdzv-endpoint=127.0.0.1:0", example, "--device", device, "--backend", "gloo", "allhands")
    print(output)
    gloo, ours = (float(re.search(rf"{name}: accuracy ([\d.]+)", output)[1]) for name in ("gloo", "allhands"))
    assert ours >= 0.95
    assert ours == pytest.approx(gloo, abs=0.006)


@pytest.mark.skipif(_bases.Base is not _bases.Backend, reason="the list is of a later torch's tests")
@pytest.mark.parametrize(
    ("selection", "summary"),
    [
        (["--list", HERE / "gloo_passes.txt", "--match", "^(?!test_ddp_logging_data_cpu)"], "111 passed, 0 failed"),
        (["--like", "mpi", "--match", "all_to_all"], "12 passed, 0 failed"),
    ],
    ids=["gloo", "all_to_all"],
)
def test_the_suite_of_torch(selection, summary):
    """DDP logs every backend that is not built into torch as "custom", which fails the one test left out."""
    assert summary in run(PYTHON, HERE / "torch_suite.py", "allhands", "--world", 3, "--verbose", *selection)
