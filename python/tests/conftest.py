import os

# Ranks are forked. So this process starts neither CUDA nor a pool of threads, and imports what each of them would.
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import pytest
import torch
import torch._dynamo
import torch.distributed.tensor

import allhands.torch._gloo  # noqa: F401

torch.testing.assert_close(torch.ones(1), torch.ones(1))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
