"""Makes a group that the program has formed itself torch's default one."""

import sys
from typing import NoReturn, Self

import torch.distributed as dist

from allhands._native import Group
from allhands.torch._errors import Error, from_library, refusal
from allhands.torch._member import member_of


class _NoStore(dist.Store):
    """Ranks that were to meet in a private store would wait for each other until their timeout."""

    def _refuse(self, *arguments: object, **named: object) -> NoReturn:
        raise Error(
            "the default group came from allhands.torch.init_process_group, and has no store; so it allows only new "
            "groups of allhands with the same options, and neither TORCH_DISTRIBUTED_DEBUG=DETAIL nor "
            "TORCH_DIST_INIT_BARRIER",
            "settings",
        )

    set = get = add = wait = check = compare_set = _refuse

    def clone(self) -> Self:
        return self


# Torch's C++ does not keep the Python half alive.
_NO_STORE = _NoStore()


def init_process_group(group: Group) -> dist.ProcessGroup:
    """Makes `group` torch's default process group, and returns that. It talks to no other rank and to no store.

    Any process groups that torch has are destroyed first, so call it after each change of an `allhands.Elastic` job,
    and then wrap the model in DDP again. Destroying it closes `group`.
    """
    if dist.is_initialized():
        default = member_of(world := dist.distributed_c10d._get_default_group())
        if default is not None and default.group._is_same(group):
            return world
        members = filter(None, map(member_of, dist.distributed_c10d._world.pg_map))
        if any(member.group._is_same(group) for member in members):
            raise refusal("the group belongs to one of torch's process groups, which would be destroyed with it")
        dist.destroy_process_group()
    # Torch wraps the hook anew each time, without end.
    hook = sys.excepthook
    formed = group._with_errors(from_library)
    dist.init_process_group("allhands", store=_NO_STORE, rank=group.rank, world_size=group.size, pg_options=formed)
    sys.excepthook = hook
    return dist.distributed_c10d._get_default_group()
