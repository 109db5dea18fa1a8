"""Tensors that the other ranks of a host read where they lie, for programs and for DDP and FSDP2."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from allhands._native import SharedBytes

_are_buckets_shared = False


def shared_tensor(shape: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """A CPU tensor of zeros, in memory that collectives need not copy for the other ranks of this host.

    Any call takes it or a contiguous view of it, whatever tensors the other ranks pass, and gives the same bits. It
    cannot grow. Where the system cannot share memory it is an ordinary tensor. A forked child keeps its own writes,
    but on other pages sees its parent's later ones.
    """
    return _tensor_in(SharedBytes, shape, dtype)


def share_ddp_buckets(enabled: bool = True) -> None:
    """From now on, DDP makes its buckets on the CPU as by `shared_tensor`. Call it before wrapping the model."""
    global _are_buckets_shared
    _are_buckets_shared = enabled
    _wrap_reducer()


def share_fsdp_buffers(model: nn.Module) -> None:
    """Has FSDP2 gather and reduce `model` in shared tensors, if it is on the CPU. Call it after `fully_shard`."""
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

    modules = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not modules:
        raise ValueError("the model has no module that fully_shard has been applied to")
    all_gather: Any = DefaultAllGather()
    reduce_scatter: Any = DefaultReduceScatter()
    all_gather.allocate = reduce_scatter.allocate = _Pool().allocate
    for module in modules:
        if module._get_fsdp_state()._device.type == "cpu":
            module.set_custom_all_gather(all_gather)
            module.set_custom_reduce_scatter(reduce_scatter)


class _Pool:
    """Reuses memory once no tensor refers to it, since FSDP2 asks anew for each call and fresh pages are slow."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[SharedBytes]] = defaultdict(list)

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return _tensor_in(self._lease, size, dtype)

    def _lease(self, size_bytes: int) -> memoryview:
        # Layers of similar size take turns with one block. Its untouched end takes no memory.
        block_bytes = 1 << (size_bytes - 1).bit_length()
        free = self._free[block_bytes]
        block = free.pop() if free else SharedBytes(block_bytes)
        lease = memoryview(block)[:size_bytes]
        weakref.finalize(lease, free.append, block)
        return lease


class _SharingBuckets(TorchDispatchMode):
    """DDP's C++ takes no allocator. But its buckets are the only empty tensors of floats that it asks for."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.empty.memory_format and kwargs.get("device") == torch.device("cpu"):
            dtype = kwargs.get("dtype") or torch.get_default_dtype()
            if dtype.is_floating_point or dtype.is_complex:
                return shared_tensor(args[0], dtype)
        return func(*args, **kwargs)


@functools.cache
def _wrap_reducer() -> None:
    """Buckets are made with the reducer, and again once it has seen the order in which gradients come."""

    def sharing_buckets(method: Callable[..., Any]) -> Any:
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def wrapper(*arguments: Any, **named: Any) -> Any:
            if not _are_buckets_shared:
                return method(*arguments, **named)
            with _SharingBuckets():
                return method(*arguments, **named)

        return wrapper

    reducer: Any = dist.Reducer
    reducer.__init__ = sharing_buckets(reducer.__init__)
    reducer._rebuild_buckets = sharing_buckets(reducer._rebuild_buckets)


def _tensor_in(allocate: Callable[[int], object], shape: int | Sequence[int], dtype: torch.dtype | None) -> Tensor:
    # It has torch check the arguments, and takes no memory.
    pattern = torch.empty(shape, dtype=dtype, device="meta")
    tensor = torch.empty(0, dtype=dtype, device="cpu")
    if not pattern.numel():
        return tensor.resize_(pattern.shape)
    storage = torch.frombuffer(allocate(pattern.nbytes), dtype=torch.uint8).untyped_storage()
    return tensor.set_(storage, 0, pattern.shape, pattern.stride())
