"""DDP's built-in hook that compresses to 16 bits, for groups of ours.

Its C++ asserts that a future holds a C++ list, which no future that Python completes does. Torch has the same hook in
Python, so that is registered in its place.
"""

import functools
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from allhands.torch._member import member_of


@functools.cache
def install() -> None:
    register = DistributedDataParallel._register_builtin_comm_hook

    @functools.wraps(register)
    def method(model: Any, comm_hook_type: Any) -> None:
        if comm_hook_type != dist.BuiltinCommHookType.FP16_COMPRESS or member_of(model.process_group) is None:
            register(model, comm_hook_type)
            return
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model.register_comm_hook(model.process_group, fp16_compress_hook)
        model.logger._set_comm_hook_name(str(comm_hook_type))

    DistributedDataParallel._register_builtin_comm_hook = method  # type: ignore[method-assign]
