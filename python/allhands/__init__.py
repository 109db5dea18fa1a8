"""Collective communication over TCP and shared memory, and a torch.distributed backend.

With torch, `dist.init_process_group("allhands")` is all there is to it, and `ALLHANDS_REPLACE_GLOO=1` does the same for
programs that say "gloo". Without torch, calls take NumPy arrays and anything else with the buffer protocol or DLPack:

    with allhands.from_env() as world:
        gradients = numpy.full(1000, world.rank, numpy.float32)
        world.all_reduce(gradients, "avg")
"""

import sys as _sys
from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from allhands import _native, _registration
from allhands._elastic import Elastic
from allhands._errors import Error
from allhands._joining import connect, from_env
from allhands._native import Calls, CallStats, Group, Received, Stats, Work
from allhands._options import Options
from allhands._registration import replace_gloo
from allhands._shared import shared_array

__all__ = [
    "CallStats",
    "Calls",
    "Elastic",
    "Error",
    "Group",
    "Options",
    "Received",
    "Stats",
    "Work",
    "connect",
    "from_env",
    "replace_gloo",
    "shared_array",
]
__version__ = _native.version()


def __getattr__(name: str) -> _ModuleType:
    """`allhands.cuda` and `allhands.torch` import torch, so they are loaded on first use."""
    if name not in ("cuda", "torch"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _import_module(f"{__name__}.{name}")


# Importing torch takes seconds, so that is left to the program. If it comes later, an entry point does this.
if _sys.modules.get("torch") is not None:
    _registration.register()
