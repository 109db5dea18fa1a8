import os

# Ranks are forked. So this process starts neither CUDA nor a pool of threads, and imports what each of them would.
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import pytest
import torch
import torch._dynamo
import torch.distributed.tensor

import allhands.torch._joining  # noqa: F401
from allhands.torch import _bases

torch.testing.assert_close(torch.ones(1), torch.ones(1))

BASES = dict.fromkeys([_bases.Base, _bases.ProcessGroup])


@pytest.fixture(params=BASES, ids=lambda base: base.__name__)
def base(request, monkeypatch):
    """Runs a test on each base that this torch can use."""
    if request.param is not _bases.Base:
        monkeypatch.setattr(_bases, "Base", request.param)
        # Versions that have both give a flight recorder to the backends of a group, and this base has none.
        monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
