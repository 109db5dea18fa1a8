"""Tells torch about the backend. This runs on every `import torch`, so the backend itself is loaded on first use."""

import functools
import os
from typing import Any

from allhands import _native
from allhands._errors import Error

_SWITCH = "ALLHANDS_REPLACE_GLOO"


def register() -> None:
    """Makes "allhands" a backend of torch.distributed, and "gloo" too if the variable says so. It may be repeated."""
    import torch.distributed as dist

    if not dist.is_available():
        return
    dist.Backend.register_backend("allhands", _create, extended_api=True, devices=["cpu", "cuda"])
    try:
        is_on = _native.parse_switch(os.environ.get(_SWITCH, "").strip() or "off")
    except ValueError as error:
        raise Error(f"{_SWITCH}: {error}", "settings") from None
    if is_on:
        _take_over()


def replace_gloo() -> None:
    """Makes every Gloo group of torch's an allhands group from now on, as `ALLHANDS_REPLACE_GLOO=1` does.

    It sets that variable, so the processes that this one starts follow suit. It raises if torch has already made a
    Gloo group.
    """
    _take_over()
    os.environ[_SWITCH] = "1"


def _take_over() -> None:
    """Has Gloo's class make our groups. Every way to a Gloo group ends there, whenever the class was imported."""
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_gloo_available()):
        raise Error("allhands cannot replace Gloo: this build of torch has none; name the backend allhands", "settings")
    c10d = dist.distributed_c10d
    gloo: Any = dist.ProcessGroupGloo
    if hasattr(gloo, "_allhands_devices"):
        return
    if any(":gloo" in backends for backends in c10d._world.pg_backend_config.values()):
        raise Error("replace_gloo must come before init_process_group: a real Gloo group already exists", "settings")

    def new(requested: type, *arguments: Any, **named: Any) -> Any:
        from allhands.torch._gloo import construct

        return construct(requested, *arguments, **named)

    create_real_device = gloo.create_device

    def create_device(hostname: str = "", interface: str = "", **named: Any) -> Any:
        """Notes what a device is for, since it does not say. None is ever used, so equal requests share one."""
        if (hostname, interface) not in gloo._allhands_devices:
            gloo._allhands_devices[hostname, interface] = create_real_device(hostname, interface, **named)
        return gloo._allhands_devices[hostname, interface]

    gloo._allhands_devices = {}
    gloo.__new__, gloo.create_device = staticmethod(new), staticmethod(create_device)
    if hasattr(c10d, "new_comm"):
        c10d.new_comm = functools.partial(_refuse_gloo_of_torchcomms, c10d.new_comm)


def _refuse_gloo_of_torchcomms(new_comm: Any, backend: str, *arguments: Any, **named: Any) -> Any:
    if backend == "gloo":
        raise Error(f"allhands cannot replace the Gloo of torchcomms; turn off torchcomms or {_SWITCH}", "settings")
    return new_comm(backend, *arguments, **named)


def _create(request: Any, pg_options: object) -> Any:
    from allhands.torch._joining import create

    return create(request, pg_options)
