"""Frameworks from PyPI, each on the real Gloo and then on allhands. `python/check --clients` installs them all."""

import importlib.util
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from ranks import PYTHON, TORCHRUN, free_port, missing, run

CLIENTS = Path(__file__).with_name("clients")
ANNOUNCEMENT = "has taken Gloo's place"
beside_ci = pytest.mark.clients


def losses(output):
    return {name: json.loads(numbers) for name, numbers in re.findall(r"losses of (.*): (\[.*\])", output)}


def compare(package, command, *, by_name=False, count=1, **environment):
    """With `by_name`, the program is also run with "allhands" as its argument and the switch off."""
    if not importlib.util.find_spec(package):
        missing(package)
    gloo = run(*command, ALLHANDS_REPLACE_GLOO="0", **environment)
    outputs = [run(*command, ALLHANDS_REPLACE_GLOO="1", **environment)]
    assert ANNOUNCEMENT in outputs[0] and ANNOUNCEMENT not in gloo
    if by_name:
        outputs.append(run(*command, "allhands", ALLHANDS_REPLACE_GLOO="0", **environment))

    expected = losses(gloo)
    print(expected)
    assert len(expected) == count, gloo
    assert all(numbers[-1] < 0.8 * numbers[0] for numbers in expected.values()), "nothing was learnt"
    # With two ranks, no order of adding can change a bit.
    assert [losses(output) for output in outputs] == [expected] * len(outputs)


def isolated():
    """What runs a command with no network but loopback."""
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"]).returncode:
        missing("root, iproute2 and network namespaces")
    return "unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"


def test_accelerate_and_trainer():
    compare("transformers", [*TORCHRUN, CLIENTS / "hugging_face.py"], count=2)


@beside_ci
def test_lightning():
    compare("lightning", [PYTHON, CLIENTS / "with_lightning.py"], by_name=True)


@beside_ci
def test_deepspeed_zero():
    compare("deepspeed", [*TORCHRUN, CLIENTS / "with_deepspeed.py"], count=3, DS_ACCELERATOR="cpu")


@beside_ci
def test_ray_train():
    """Ray opens its ports to all and asks for cloud metadata, so it gets a network that leads nowhere."""
    compare("ray", [*isolated(), PYTHON, CLIENTS / "with_ray.py"], RAY_USAGE_STATS_ENABLED="0")


@beside_ci
def test_torchft():
    launch = PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"
    compare("torchft", [*launch, CLIENTS / "with_torchft.py"], by_name=True)


@beside_ci
def test_torchfts_manager_heals_a_new_replica():
    if not importlib.util.find_spec("torchft"):
        missing("torchft")
    output = run(*isolated(), PYTHON, CLIENTS / "with_torchft_manager.py", ALLHANDS_REPLACE_GLOO="1")
    assert ANNOUNCEMENT in output
    finished = re.findall(r"^(\w): loss ([\d.]+), undisturbed \2$", output, re.MULTILINE)
    assert sorted(name for name, _ in finished) == ["b", "c", "d"], output
