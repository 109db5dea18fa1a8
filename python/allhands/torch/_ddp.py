"""Steers DDP around the two parts of its C++ that cannot work with a backend in Python."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from allhands.torch._member import member_of


@functools.cache
def install() -> None:
    ddp: Any = DistributedDataParallel
    ddp._ddp_init_helper = _hiding_gloos_name(ddp._ddp_init_helper)
    ddp._register_builtin_comm_hook = _compressing_in_python(ddp._register_builtin_comm_hook)


def _hiding_gloos_name(initialise: Callable[..., None]) -> Callable[..., None]:
    """DDP's logger casts the backend of a group named "gloo" to Gloo's class, unchecked, and reads its fields."""

    @functools.wraps(initialise)
    def method(model: Any, *arguments: Any, **named: Any) -> None:
        group, types = model.process_group, dist.ProcessGroup.BackendType
        # A group that is ours as a whole never gives C++ that name.
        if member_of(group) in (None, group) or group.name() != "gloo":
            initialise(model, *arguments, **named)
            return
        # A group's name is that of its default backend's type.
        device = next(device for device in group._device_types if member_of(group, [device]))
        backend = group._get_backend(device)
        group._register_backend(device, types.CUSTOM, backend)
        group._set_default_backend(types.CUSTOM)
        try:
            initialise(model, *arguments, **named)
        finally:
            group._register_backend(device, types.GLOO, backend)
            group._set_default_backend(types.GLOO)

    return method


def _compressing_in_python(register: Callable[..., None]) -> Callable[..., None]:
    """The built-in hook asserts that a future holds a C++ list, which none does that Python completes."""

    @functools.wraps(register)
    def method(model: Any, comm_hook_type: Any) -> None:
        if comm_hook_type != dist.BuiltinCommHookType.FP16_COMPRESS or member_of(model.process_group) is None:
            register(model, comm_hook_type)
            return
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model.register_comm_hook(model.process_group, fp16_compress_hook)
        model.logger._set_comm_hook_name(str(comm_hook_type))

    return method
