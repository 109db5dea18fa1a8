"""Torch's current CUDA stream, read and set in a fraction of the usual time."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch

_T = TypeVar("_T")


def current_stream(device: int) -> torch.cuda.Stream:
    """As torch's, which takes several microseconds to make a new object each time."""
    return _current_stream(device, torch._C._cuda_getCurrentStream(device))


def run_on(stream: torch.cuda.Stream, device: int, function: Callable[[], _T]) -> _T:
    """Calls `function` as in `torch.cuda.stream(stream)`."""
    # Setting a stream also makes its device the current one.
    if device != torch.cuda.current_device():
        with torch.cuda.stream(stream):
            return function()
    previous = current_stream(device)
    try:
        torch.cuda.set_stream(stream)
        return function()
    finally:
        torch.cuda.set_stream(previous)


@functools.lru_cache(maxsize=256)
def _current_stream(device: int, identity: object) -> torch.cuda.Stream:
    """`identity` is torch's for the stream that is current now."""
    return torch.cuda.current_stream(device)
