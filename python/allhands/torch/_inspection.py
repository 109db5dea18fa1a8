"""The way from torch's process groups to the library's."""

import torch.distributed as dist

from allhands._native import Group
from allhands.torch._collectives import Collectives


def group_of(process_group: dist.ProcessGroup | None = None) -> Group:
    """The group behind `process_group` or the default one, for its `stats`, `delays` and `flight_record`.

    It stays torch's to close.
    """
    process_group = process_group or dist.distributed_c10d._get_default_group()
    # A rank outside a group has a number in its place.
    for device in getattr(process_group, "_device_types", ()):
        backend: object = process_group._get_backend(device)
        if isinstance(backend, Collectives):
            return backend._group
    raise ValueError("this rank is not in the process group, or the group does not use allhands")
