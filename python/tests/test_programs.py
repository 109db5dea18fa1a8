"""What needs an interpreter of its own: imports, launchers, the example and torch's own suite."""

import re
from pathlib import Path

import pytest
import torch

from ranks import PYTHON, TORCHRUN, run

HERE = Path(__file__).parent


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


def test_the_example_reaches_the_accuracy_of_gloo(device):
    """It runs under torchrun."""
    example = HERE.parents[1] / "examples" / "digits.py"
    output = run(*TORCHRUN, example, "--device", device, "--backend", "gloo", "allhands")
    print(output)
    gloo, ours = (float(re.search(rf"{name}: accuracy ([\d.]+)", output)[1]) for name in ("gloo", "allhands"))
    assert ours >= 0.95
    assert ours == pytest.approx(gloo, abs=0.006)


@pytest.mark.skipif(not torch.__version__.startswith("2.16."), reason="the list is of the tests of torch 2.16")
@pytest.mark.parametrize(
    ("backend", "selection", "summary"),
    [
        (
            "gloo",
            ["--list", HERE / "gloo_passes.txt", "--match", "^(?!test_ddp_logging_data_cpu)"],
            "111 passed, 0 failed",
        ),
        ("allhands", ["--like", "mpi", "--match", "all_to_all"], "12 passed, 0 failed"),
    ],
    ids=["in_gloos_place", "all_to_all"],
)
def test_the_suite_of_torch(backend, selection, summary):
    """DDP logs every backend that is not built into torch as "custom", which fails the one test left out."""
    command = PYTHON, HERE / "torch_suite.py", backend, "--world", 3, "--verbose", "--ours", *selection
    assert summary in run(*command, ALLHANDS_REPLACE_GLOO="1")
