"""What `ProcessGroupGloo(...)` makes once allhands has taken Gloo's place."""

import functools
import ipaddress
import socket
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from allhands import _native
from allhands._options import Options
from allhands.torch import _variables
from allhands.torch._bases import Base, ProcessGroup
from allhands.torch._errors import Error
from allhands.torch._joining import form, group_name, helper_variables, other_backends
from allhands.torch._meeting import Request
from allhands.torch._member import Origin
from allhands.torch._reconfigure import Reconfigurable

_RealGloo: Any = c10d.ProcessGroupGloo
_FIRST_TORCH_WITH_BACKENDS = "2.14"
_TORCHS_CALLERS = "_new_process_group_helper", "_create_gloo_process_group"

_has_announced = False


class _Disguise:
    """A group of ours that `isinstance` takes for Gloo's. Its `type` tells the truth."""

    _Options = _RealGloo._Options

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return _RealGloo


class InGloosPlace(_Disguise, Base):  # type: ignore[misc, valid-type]
    pass


class ReconfigurableInGloosPlace(_Disguise, Reconfigurable):  # type: ignore[misc]
    pass


def construct(
    requested: type,
    store: dist.Store,
    rank: int,
    size: int,
    timeout: Any = dist.constants.default_pg_timeout,
    enable_reconfigure: bool = False,
    *,
    options: Any = None,
) -> InGloosPlace | ReconfigurableInGloosPlace:
    """Takes the arguments of Gloo's constructor, whose fourth is a timeout or options."""
    if requested is not c10d.ProcessGroupGloo:
        raise _cannot(f"in {requested.__qualname__}, which is a subclass of ProcessGroupGloo")
    if isinstance(timeout, _RealGloo._Options):
        options = timeout
    if options is not None:
        timeout, enable_reconfigure = options._timeout, getattr(options, "enable_reconfigure", False)
    if not isinstance(timeout, timedelta):
        timeout = timedelta(seconds=timeout)

    # Between the caller and this function lies the one that stands in for `__new__`.
    caller = sys._getframe(2).f_code.co_name
    if Base is ProcessGroup:
        _refuse_mixing(caller)
    if enable_reconfigure and caller in _TORCHS_CALLERS and (others := other_backends("gloo")):
        raise _cannot(f"beside {' and '.join(others)} in a group with enable_reconfigure")
    if caller in _TORCHS_CALLERS and (helper := helper_variables()):
        ranks, pg_options = helper["global_ranks_in_group"], helper["backend_options"]
        name = group_name(helper["group_name"], helper["group_desc"], ranks)
        settings = pg_options if isinstance(pg_options, Options) else Options()
    else:
        ranks, name, settings = (), None, _settings_of_devices(options._devices if options else [])

    request = Request(Origin(store, settings, _variables.of_gloo()), rank, size, timeout, name, ranks)
    backend = ReconfigurableInGloosPlace(request) if enable_reconfigure else InGloosPlace(*form(request))
    if options:
        for field in "_threads", "_devices", "global_ranks_in_group", "group_name":
            setattr(backend.options, field, getattr(options, field))
    _native.defer_handler_exceptions()
    _announce(rank)
    return backend


def _settings_of_devices(devices: list[Any]) -> Options:
    """The addresses and interfaces that Gloo's `devices` were made for. A default device leaves both open."""
    made_for = [pair for pair, device in _RealGloo._allhands_devices.items() if device in devices]
    # Many hosts' own names mean loopback to them, which is no address to give to peers.
    made_for = [(host, interface) for host, interface in made_for if not _is_name_of_loopback(host)]

    def joined_unless_set(variable: str, names: list[str]) -> str | None:
        joined = ",".join(dict.fromkeys(filter(None, names)))
        return joined if joined and not _variables.value(variable) else None

    return Options(
        advertise=joined_unless_set("ALLHANDS_ADVERTISE", [host for host, _ in made_for]),
        interface=joined_unless_set("ALLHANDS_INTERFACE", [interface for _, interface in made_for]),
    )


def _is_name_of_loopback(host: str) -> bool:
    addresses = [found[4][0] for found in socket.getaddrinfo(host, None)] if host else [host]
    return host not in addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses)


def _refuse_mixing(caller: str) -> None:
    """Where ours must be the whole process group, torch would drop the group's other backends without a word."""
    if caller == "_create_process_group_wrapper":
        raise _needs_later_torch("in the checks of TORCH_DISTRIBUTED_DEBUG=DETAIL")
    if caller in _TORCHS_CALLERS and (others := other_backends("gloo")):
        raise _needs_later_torch(f"beside {' and '.join(others)} in one process group")
    _refuse_registration()


@functools.cache
def _refuse_registration() -> None:
    """Explains what would otherwise be a `TypeError` that lists signatures."""
    register = dist.ProcessGroup._register_backend

    @functools.wraps(register)
    def _register_backend(*arguments: Any, **named: Any) -> None:
        if any(type(argument) is InGloosPlace for argument in (*arguments[1:], *named.values())):
            raise _needs_later_torch("in a process group that is put together with _register_backend")
        register(*arguments, **named)

    dist.ProcessGroup._register_backend = _register_backend  # type: ignore[method-assign]


def _announce(rank: int) -> None:
    """One line for a job: from rank 0 of a process's first group."""
    global _has_announced
    if rank == 0 and not _has_announced and sys.stderr:
        sys.stderr.write(f"allhands {_native.version()} has taken Gloo's place (ALLHANDS_REPLACE_GLOO)\n")
    _has_announced = True


def _needs_later_torch(where: str) -> Error:
    return _cannot(f"{where} on torch {torch.__version__}; that needs torch {_FIRST_TORCH_WITH_BACKENDS} or later")


def _cannot(where: str) -> Error:
    return Error(f"allhands cannot replace Gloo {where}. To use the real Gloo, unset ALLHANDS_REPLACE_GLOO", "settings")
