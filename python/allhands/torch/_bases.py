"""The two ways in which Python can be a backend of torch's."""

# Our methods replace overloads, which torch's stubs spell out.
# mypy: disable-error-code="assignment, misc, override"

import dataclasses
import functools
import types
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from allhands._native import Group
from allhands.torch import _ddp, _dispatcher, _forwarding
from allhands.torch._collectives import Collectives
from allhands.torch._meeting import Request, meet
from allhands.torch._member import Origin, member_of
from allhands.torch._messages import Messages
from allhands.torch._work import Work

_KEPT_CALLS = 1024


class Backend(Collectives, Messages, c10d.Backend):
    """One backend among those of a process group that torch makes."""

    supports_shrinking = True
    supports_splitting = True

    def __init__(self, group: Group, origin: Origin) -> None:
        c10d.Backend.__init__(self, group.rank, group.size)
        Collectives.__init__(self, group, origin)
        _ddp.install()
        _dispatcher.install()
        _forwarding.install()
        # Once registered anywhere, a backend's Python half lives as long as C++ has the other. Torch's debugging
        # wrapper does not see to that itself.
        holder = dist.ProcessGroup(origin.store, group.rank, group.size)
        holder._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, self)

    def split(self, store: dist.Store, ranks: Sequence[int], opts: Any) -> "Backend | None":
        if self._rank in ranks:
            return self._split_off(store, ranks, opts.group_name, opts._timeout)
        return type(self)(self.group, self.origin) if _forwarding.needs_placeholder() else None

    def shrink(self, ranks_to_exclude: Sequence[int], shrink_flags: int = 0, opts_override: Any = None) -> "Backend":
        """Only the ranks that stay call this. Torch then destroys this group, or with `SHRINK_ABORT` aborts it."""
        if shrink_flags & dist.distributed_c10d.SHRINK_ABORT:
            # With the default group all others go, and a rank that stays may be waiting in any of them.
            is_default = dist.is_initialized() and member_of(dist.group.WORLD) is self
            others = map(member_of, dist.distributed_c10d._world.pg_map) if is_default else ()
            for member in {self, *filter(None, others)}:
                member.abort()
        ranks = sorted(set(range(self._size)) - set(map(self._peer, ranks_to_exclude)))
        timeout = getattr(opts_override, "_timeout", self.options._timeout)
        return self._split_off(self.origin.store, ranks, f"{self.options.group_name}:shrunk", timeout)

    def merge(self, store: dist.Store, opts: Any, rank: int, size: int) -> "Backend":
        origin = dataclasses.replace(self.origin, store=store)
        return type(self)(meet(Request(origin, rank, size, opts._timeout, opts.group_name)), origin)


class ProcessGroup(Collectives, Messages, c10d.ProcessGroup):
    """The whole process group, for versions of torch whose `Backend` cannot be subclassed."""

    def __init__(self, group: Group, origin: Origin) -> None:
        c10d.ProcessGroup.__init__(self, group.rank, group.size)
        Collectives.__init__(self, group, origin)
        _ddp.install()
        self._name = self._description = ""
        self._kept: deque[Work] = deque(maxlen=_KEPT_CALLS)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "ProcessGroup | None":
        if self._rank not in ranks:
            return None
        # These versions of torch number the members in their old order.
        ranks = sorted(ranks)
        name = group_name or f"{self._name}:split:{list(ranks)}"
        store = dist.PrefixStore(f"{name}/", self.origin.store)
        child = self._split_off(store, ranks, name, timeout or (opts or self.options)._timeout)
        child._name, child._description = name, group_desc or f"{self._description}:split"
        return child

    def merge_remote_group(
        self,
        store: dist.Store,
        size: int,
        timeout: timedelta = dist.constants.default_pg_timeout,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> "ProcessGroup":
        """The ranks are numbered as they arrive."""
        origin, rank = dataclasses.replace(self.origin, store=store), store.add("allhands/merge", 1) - 1
        merged = type(self)(meet(Request(origin, rank, size, timeout, group_name)), origin)
        merged._name = group_name or f"{self._name}:merge"
        merged._description = group_desc or f"{self._description}:merge"
        return merged

    def _hand_out(self, work: Work) -> Work:
        # DDP's `join` counts the ranks by an allreduce of one element, and gives the `Work` to C++ with no reference to
        # its Python half. Were that freed, the backward pass would wait for ever, so the latest such calls are kept.
        # A loss or a view is never that count, and keeping it would keep its graph or its storage alive.
        if work.name == "all_reduce" and len(work.outputs) == 1:
            (count,) = work.outputs
            if count.numel() == 1 and not (count.requires_grad or count._is_view()):
                self._kept.append(work)
        # The methods of torch's that ours replace would do this, so that `wait_tensor` finds the call.
        if c10d._allow_inflight_collective_as_graph_input():
            outputs = [output for output in work.outputs if not output.is_sparse]
            for output in outputs:
                c10d._register_work(output, work)
            work.after_wait = functools.partial(_unregister, outputs)
        return work

    # Torch would ask the group's backends for the rest, and this one has none.

    use_pg_for_symm_mem_rendezvous = False

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self.origin.store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def name(self) -> str:
        return self.origin.backend_name

    _get_backend_name = name

    def getBackendName(self) -> str:
        """This is what C++ is told. Given "gloo", DDP's logger would look for Gloo's class."""
        return "allhands"

    def _has_hooks(self) -> bool:
        return False

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False


def _unregister(outputs: Sequence[torch.Tensor]) -> None:
    for output in outputs:
        torch.ops._c10d_functional.wait_tensor(output)


# A class that pybind11 gave no constructor has only this slot wrapper, which raises.
_has_constructor = not isinstance(c10d.Backend.__init__, types.WrapperDescriptorType)
Base: type[Backend | ProcessGroup] = Backend if _has_constructor else ProcessGroup
