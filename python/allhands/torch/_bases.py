"""The two ways in which Python can be a backend of torch's."""

# Torch's stubs do not know that a blocking call may return None.
# mypy: disable-error-code="assignment, misc, override"

import types
from collections import deque
from datetime import timedelta
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from allhands._native import Group
from allhands._registration import NAME
from allhands.torch import _sparse
from allhands.torch._collectives import DEFAULTS, Collectives, Tensors
from allhands.torch._work import Work

_KEPT_CALLS = 1024


class Backend(Collectives, c10d.Backend):
    """One backend among those of a process group that torch makes."""

    def __init__(self, group: Group, is_ordered: bool) -> None:
        c10d.Backend.__init__(self, group.rank, group.size)
        Collectives.__init__(self, group, is_ordered)
        _sparse.admit_broadcasts()

    @property
    def options(self) -> Any:
        """Torch then uses plain ones."""
        return None

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        self._monitored_barrier(opts if isinstance(opts, timedelta) else opts.timeout)


class ProcessGroup(Collectives, c10d.ProcessGroup):
    """The whole process group, for versions of torch whose `Backend` cannot be subclassed."""

    supports_coalescing = False
    supports_splitting = False

    _allgather_base = Collectives.all_gather_single
    _reduce_scatter_base = Collectives.reduce_scatter_single
    alltoall_base = Collectives.all_to_all_single
    allgather_into_tensor_coalesced = Collectives.all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = Collectives.reduce_scatter_single_coalesced
    _set_default_timeout = Collectives.set_timeout

    def __init__(self, group: Group, is_ordered: bool) -> None:
        c10d.ProcessGroup.__init__(self, group.rank, group.size)
        Collectives.__init__(self, group, is_ordered)
        self._name = self._description = ""
        self._kept: deque[Work] = deque(maxlen=_KEPT_CALLS)

    def allreduce(self, tensors: Tensors, opts: Any = DEFAULTS) -> Work | None:
        work = Collectives.allreduce(self, tensors, opts)
        # DDP's `join` counts the ranks in one element, and gives the `Work` to C++ with no reference to its Python
        # half. Were that freed, the backward pass would wait for ever.
        # A loss or a view would keep its graph or its storage alive, and is never that count.
        if work is not None and tensors[0].numel() == 1 and not (tensors[0].requires_grad or tensors[0]._is_view()):
            self._kept.append(work)
        return work

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        self._monitored_barrier(timeout)

    # Torch would ask the group's backends for the rest, and this one has none.

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _get_backend_name(self) -> str:
        return NAME


# A class that pybind11 gave no constructor has only this stand-in, which raises.
_has_constructor = not isinstance(c10d.Backend.__init__, types.WrapperDescriptorType)
Base: type[Backend | ProcessGroup] = Backend if _has_constructor else ProcessGroup
