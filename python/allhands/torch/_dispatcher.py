"""Lets tensors through torch's dispatcher that it would otherwise stop or replace on their way to a `Backend`."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_leaves, tree_map_only

from allhands.torch._member import member_of

_LAZY_KEYS = "Negative", "Conjugate"


@functools.cache
def install() -> torch.library.Library:
    """The kernels last as long as the result, which the cache keeps."""
    library = torch.library.Library("c10d", "IMPL")
    # A sparse tensor may be broadcast, as it may already be reduced. The kernels for dense ones only pass it on.
    for device in "CPU", "CUDA":
        if not _has_kernel("c10d::broadcast_", f"Sparse{device}"):
            dense = DispatchKeySet(getattr(DispatchKey, device))
            kernel = functools.partial(torch.ops.c10d.broadcast_.default.redispatch, dense)
            library.impl("broadcast_", kernel, f"Sparse{device}")

    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and "." not in name:
            operator = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            names = [argument.name for argument in operator._schema.arguments]
            for key in _LAZY_KEYS:
                if "process_group" in names and not _has_kernel(name, key):
                    kernel = functools.partial(_pass_lazy_views, operator, names.index("process_group"))
                    library.impl(operator, kernel, key, with_keyset=True)
    return library


def _pass_lazy_views(operator: Any, group_index: int, keys: DispatchKeySet, *arguments: Any) -> Any:
    """Torch gives a backend a copy of a lazily negated or conjugated view, and a result written there is lost.

    Ours can write to the view. Other backends would ignore its sign, so they get their copy as before.
    """
    devices = [leaf.device for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
    if member_of(dist.ProcessGroup.unbox(arguments[group_index]), devices) is None:
        arguments = tree_map_only(Tensor, lambda tensor: tensor.resolve_neg().resolve_conj(), arguments)
    for key in _LAZY_KEYS:
        keys = keys.remove(getattr(DispatchKey, key))
    return operator.redispatch(keys, *arguments)


def _has_kernel(operator: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator, key)
