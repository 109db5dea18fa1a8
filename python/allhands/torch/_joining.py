"""Forms the group that `init_process_group`, `new_group` or a program with a store of its own asks for."""

import dataclasses
import inspect
import os
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from allhands._native import Group
from allhands._options import Options
from allhands.torch import _variables
from allhands.torch._bases import Base, ProcessGroup
from allhands.torch._errors import refusal
from allhands.torch._meeting import Request, meet
from allhands.torch._member import Origin, member_of, subgroup
from allhands.torch._reconfigure import Reconfigurable


@dataclasses.dataclass(frozen=True)
class _Parent:
    """An earlier group, whose settings the later groups of its ranks inherit."""

    origin: Origin
    global_ranks: frozenset[int]
    group: Group | None
    """If later groups share its endpoint: a group of all ranks, in their order, that stays open on all of them."""


_parents: weakref.WeakKeyDictionary[dist.ProcessGroup, list[_Parent]] = weakref.WeakKeyDictionary()
"""For a default group, the parents other than itself."""


def process_group(store: dist.Store, rank: int, size: int, options: Options | None = None) -> dist.ProcessGroup:
    """Forms a process group of `size` ranks that meet in `store`, apart from torch's default group.

    Calls take it as their `group`. It is closed by its `shutdown`, or once nothing refers to it.
    """
    request = Request(Origin(store, options or Options()), rank, size, dist.constants.default_pg_timeout)
    backend = Base(*form(request))
    if isinstance(backend, ProcessGroup):
        return backend
    group, custom = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.CUSTOM
    group._set_default_backend(custom)
    for device in "cpu", "cuda":
        group._register_backend(torch.device(device), custom, backend)
    return group


def create(asked: Any, pg_options: object) -> Any:
    """Makes the backend "allhands". `asked` is torch's `_DistributedBackendOptions`."""
    others, is_reconfigurable = other_backends("allhands"), getattr(asked, "enable_reconfigure", False)
    if others and is_reconfigurable:
        raise refusal(f"a group with enable_reconfigure cannot have {' and '.join(others)} beside allhands")
    if not isinstance(pg_options, Options | Group | None) and not others:
        warnings.warn(f"allhands ignores pg_options of {type(pg_options)}; it takes allhands.Options", stacklevel=1)
    if others and Base is ProcessGroup:
        warnings.warn(
            f"torch {torch.__version__} cannot mix a backend written in Python with another, so allhands serves all "
            f"devices and {' and '.join(others)} none; make a group for each backend with new_group",
            stacklevel=1,
        )
    if not torch.cuda.device_count():
        # Torch takes a backend that lists CUDA to want its own tensors there, as in `ShardedTensor.gather`.
        dist.Backend.backend_capability["allhands"] = ["cpu"]

    origin = Origin(asked.store, pg_options if isinstance(pg_options, Options) else Options())
    name = group_name(asked.group_id, getattr(asked, "group_desc", None), asked.global_ranks_in_group)
    request = Request(origin, asked.group_rank, asked.group_size, asked.timeout, name, asked.global_ranks_in_group)
    if isinstance(pg_options, Group):
        backend = Base(pg_options, origin)
    else:
        backend = Reconfigurable(request) if is_reconfigurable else Base(*form(request))
    backend.options.global_ranks_in_group, backend.options.group_name = asked.global_ranks_in_group, asked.group_id
    return backend


def form(request: Request) -> tuple[Group, Origin]:
    """Returns the group, and its origin with the settings that it has inherited.

    All members must choose alike between sharing an endpoint and meeting in the store. So the choice depends only on
    the groups that they have made, and never on which of those a rank has since destroyed or aborted.
    """
    given = {name: value for name, value in vars(request.origin.options).items() if value is not None}
    parents = [parent for parent in _parents_of(request) if parent.global_ranks >= set(request.global_ranks)]
    inherited = dataclasses.replace(parents[0].origin.options, name=None, timeout=None) if parents else Options()
    origin = dataclasses.replace(request.origin, options=dataclasses.replace(inherited, **given))
    request = dataclasses.replace(request, origin=origin, name=origin.options.name or request.name)

    # Other settings must agree between ranks, or belong to the endpoint. Meeting in the store sees to both.
    shared = parents[0].group if parents and given.keys() <= {"name", "ordered_callbacks"} else None
    if shared is not None:
        seconds = request.timeout.total_seconds()
        if request.has_no_timeout and _variables.value("ALLHANDS_TIMEOUT"):
            seconds = shared.timeout
        return subgroup(shared, request.global_ranks, request.name, seconds), origin

    group = meet(request)
    if request.global_ranks and not parents:
        # The program gets a subgroup, which it may destroy when it likes. Only a group of all ranks is worth keeping.
        is_kept = list(request.global_ranks) == list(range(dist.get_world_size()))
        parent = _Parent(origin, frozenset(request.global_ranks), group if is_kept else None)
        _parents.setdefault(dist.distributed_c10d._get_default_group(), []).append(parent)
        if is_kept:
            group = subgroup(group, request.global_ranks, request.name, group.timeout)
    return group, origin


def group_name(identifier: str, description: str | None, global_ranks: Sequence[int]) -> str | None:
    """What errors call a group that torch makes."""
    if not global_ranks and description in (None, "", "undefined", "default_pg"):
        return None
    return str(identifier if description in (None, "", "undefined") else description)


def helper_variables() -> dict[str, Any]:
    """The variables of the function of torch's that is making a group, if one is. It does not pass all of them on."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    return frame.f_locals if frame else {}


def other_backends(own: str) -> list[str]:
    """The other backends in the group that torch is making, as "nccl" is in "cpu:gloo,cuda:nccl"."""
    config = helper_variables().get("backend_config")
    return sorted(set(config.get_device_backend_map().values()) - {own}) if config else []


def _parents_of(request: Request) -> Iterator[_Parent]:
    if not request.global_ranks:
        return
    world = dist.distributed_c10d._get_default_group()
    parents = _parents.get(world, [])
    # One that has yet to be reconfigured has no group of all its ranks.
    if (default := member_of(world)) is not None and default.is_open and default.group.size == world.size():
        parents = [_Parent(default.origin, frozenset(range(world.size())), default.group), *parents]
    for parent in parents:
        # A group in Gloo's place must not share an endpoint that was made without Gloo's variables.
        obeys_gloo = request.origin.gloo_variables in (None, parent.origin.gloo_variables)
        if obeys_gloo and parent.origin.process == os.getpid():
            yield parent
