"""Collectives among the GPUs of one process, on torch's tensors. They need no group and no NCCL.

A list has one tensor for each device. A call sees the work queued before it on each device's current stream, or on
`streams` if they are given, and returns when it is done. `op` is "sum", "avg", "product", "min", "max", "bit-and",
"bit-or" or "bit-xor".
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from allhands import _native
from allhands.torch import _sparse
from allhands.torch._errors import Error, refusal
from allhands.torch._tensors import Copies, copy_back, memory, readable, writable

__all__ = ["all_gather", "all_reduce", "broadcast", "is_available", "reduce", "reduce_scatter", "replicate"]

_Streams = Sequence[torch.cuda.Stream] | None
_devices = _native.Devices(Error)


def is_available(tensors: Sequence[Tensor]) -> bool:
    """Whether the calls here would take this list: tensors of one type and length, each on a different GPU."""
    try:
        return _devices.is_available(_each(readable(tensors)))
    except Error:
        return False


def broadcast(tensors: Sequence[Tensor], root: int = 0, *, streams: _Streams = None) -> None:
    """Copies `tensors[root]` to all the others. They may be sparse COO tensors."""
    _check_root(tensors, root)
    with _call(tensors, streams) as copies:
        if tensors[root].is_sparse:
            others = [tensor for index, tensor in enumerate(tensors) if index != root]
            if any(not other.is_sparse or other.shape != tensors[root].shape for other in others):
                raise refusal(f"broadcast: every tensor must be sparse and of shape {tuple(tensors[root].shape)}")
            replicas = replicate(tensors[root], [tensor.device for tensor in (tensors[root], *others)])
            for other, replica in zip(others, replicas[1:], strict=True):
                _sparse.replace(other, replica)
        else:
            dense = [
                (readable([tensor]) if index == root else writable([tensor], copies))[0]
                for index, tensor in enumerate(tensors)
            ]
            _devices.broadcast(_each(dense), root)


def replicate(source: Tensor, devices: Sequence[torch.device | str | int]) -> list[Tensor]:
    """Returns the values of `source`, which may be a sparse COO tensor, on each of `devices`.

    A source on a GPU must be on the first of them, and is itself the first result.
    """
    targets = [_gpu(device) for device in devices]
    if not targets or len(set(targets)) < len(targets):
        raise refusal(f"replicate: the devices must be one or more, and all different, not {list(map(str, targets))}")
    if source.is_cuda and source.device != targets[0]:
        raise refusal(f"replicate: the source is on {source.device}, but the first device is {targets[0]}")
    first = source.to(targets[0])
    if first.is_sparse:
        indices, values = replicate(first._indices(), targets), replicate(first._values(), targets)
        others = (_sparse.assemble(indices[index], values[index], first.shape) for index in range(1, len(targets)))
        return [first, *(other._coalesced_(first.is_coalesced()) for other in others)]
    replicas = [first, *(torch.empty(first.shape, dtype=first.dtype, device=target) for target in targets[1:])]
    broadcast(replicas)
    return replicas


def reduce(tensors: Sequence[Tensor], op: str = "sum", root: int = 0, *, streams: _Streams = None) -> None:
    """Replaces `tensors[root]` with the reduction of all, taken in order."""
    _check_root(tensors, root)
    with _call(tensors, streams) as copies:
        dense = [
            (writable([tensor], copies, is_read=True) if index == root else readable([tensor]))[0]
            for index, tensor in enumerate(tensors)
        ]
        _devices.reduce(_each(dense), op, root)


def all_reduce(tensors: Sequence[Tensor], op: str = "sum", *, streams: _Streams = None) -> None:
    """Replaces each of `tensors` with the reduction of all, taken in order."""
    with _call(tensors, streams) as copies:
        _devices.all_reduce(_each(writable(tensors, copies, is_read=True)), op)


def all_gather(inputs: Sequence[Tensor], outputs: Sequence[Tensor], *, streams: _Streams = None) -> None:
    """Fills each of `outputs` with all `inputs`, in order."""
    with _call([*inputs, *outputs], streams) as copies:
        _devices.all_gather(_each(readable(inputs)), _each(writable(outputs, copies)))


def reduce_scatter(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], op: str = "sum", *, streams: _Streams = None
) -> None:
    """Reduces `inputs`, taken in order, and leaves block i of the result in `outputs[i]`."""
    with _call([*inputs, *outputs], streams) as copies:
        _devices.reduce_scatter(_each(readable(inputs)), _each(writable(outputs, copies)), op)


@contextlib.contextmanager
def _call(tensors: Sequence[Tensor], streams: _Streams) -> Iterator[Copies]:
    """Makes `streams` current, and afterwards writes the outputs that had stand-ins."""
    if len(dtypes := {str(tensor.dtype) for tensor in tensors}) > 1:
        raise refusal(f"the tensors must have one type, not {' and '.join(sorted(dtypes))}")
    devices = list(dict.fromkeys(tensor.device for tensor in tensors))
    if streams is not None and [stream.device for stream in streams] != devices:
        raise refusal(f"there must be one stream for each of {list(map(str, devices))}, in that order")
    with contextlib.ExitStack() as stack:
        for stream in streams or ():
            stack.enter_context(torch.cuda.stream(stream))
        copies: Copies = []
        yield copies
        copy_back(copies)
        for tensor, _ in copies:
            torch.cuda.current_stream(tensor.device).synchronize()


def _each(tensors: Sequence[Tensor]) -> list[_native.Memory]:
    return [memory([tensor]) for tensor in tensors]


def _check_root(tensors: Sequence[Tensor], root: int) -> None:
    if not 0 <= root < len(tensors):
        raise refusal(f"root {root} is outside a list of {len(tensors)} tensors")


def _gpu(device: torch.device | str | int) -> torch.device:
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        raise refusal(f"replicate: {device} is not a CUDA device")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
