"""The torch.distributed backend. Programs need nothing from here to use it."""

import torch.distributed as _dist

from allhands.torch import _joining
from allhands.torch._default import init_process_group
from allhands.torch._deferring import defer_ddp_all_reduce
from allhands.torch._errors import Error
from allhands.torch._joining import process_group
from allhands.torch._member import check, group_of
from allhands.torch._shared import share_ddp_buckets, share_fsdp_buffers, shared_tensor

__all__ = [
    "Error",
    "check",
    "defer_ddp_all_reduce",
    "group_of",
    "init_process_group",
    "process_group",
    "share_ddp_buckets",
    "share_fsdp_buffers",
    "shared_tensor",
]

# Torch has not been told if it was first imported just now, with TORCH_DEVICE_BACKEND_AUTOLOAD=0.
if "allhands" not in _dist.Backend.backend_list:
    _dist.Backend.register_backend("allhands", _joining.create, extended_api=True, devices=["cpu", "cuda"])
