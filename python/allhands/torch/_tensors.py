"""Turns tensors into memory that the library can use: their own where it is dense, and otherwise a copy."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from allhands._native import Element, Memory
from allhands.torch._errors import refusal

Factor = float | Tensor | None
"""What a pre-multiplied sum multiplies its input by."""
Copies = list[tuple[Tensor, Tensor]]
"""The outputs that a call does not write directly, each with the dense tensor that stands in for it."""

# A quantized tensor is more than its elements.
_QUANTIZED = {torch.qint8, torch.qint32, torch.quint8, torch.quint4x2, torch.quint2x4}
_ELEMENTS = {
    dtype: Element(str(dtype).removeprefix("torch."), dtype.itemsize)
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and dtype not in _QUANTIZED
}


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor's values are the elements at its address, in order."""
    return (
        (type(tensor) is Tensor or type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__)
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested)
    )


def readable(tensors: Sequence[Tensor], factor: Factor = None) -> list[Tensor]:
    """Dense tensors with the values of `tensors`, times `factor`."""
    return [tensor if factor is None and is_dense(tensor) else dense_copy(tensor, factor) for tensor in tensors]


def writable(
    tensors: Sequence[Tensor], copies: Copies, *, is_read: bool = False, factor: Factor = None
) -> list[Tensor]:
    """Dense tensors that a call can write in place of `tensors`. Those that stand in are added to `copies`."""
    if factor is None and len(tensors) == 1 and is_dense(tensors[0]):
        return [tensors[0]]
    # Algorithms pass on what they have written, so outputs that share memory would spoil the data of other ranks.
    may_stay = factor is None and not overlap([tensor for tensor in tensors if is_dense(tensor)])
    dense = []
    for tensor in tensors:
        if may_stay and is_dense(tensor):
            dense.append(tensor)
            continue
        stand_in = dense_copy(tensor, factor) if is_read else _empty_like(tensor)
        if _may_repeat_elements(tensor):
            shape, strides = tuple(tensor.shape), tensor.stride()
            raise refusal(f"a tensor of shape {shape} and strides {strides} overlaps itself; write to a clone of it")
        copies.append((tensor, stand_in))
        dense.append(stand_in)
    return dense


def copy_back(copies: Copies) -> None:
    # Neither autograd nor the tensor's version may see this, just as they do not see a write by address.
    with torch.inference_mode():
        for tensor, stand_in in copies:
            tensor.data.copy_(stand_in)


def dense_copy(tensor: Tensor, factor: Factor = None) -> Tensor:
    copy = _empty_like(tensor).copy_(tensor.detach())
    return copy if factor is None else scale(copy, factor)


def scale(tensor: Tensor, factor: float | Tensor) -> Tensor:
    """Multiplies `tensor` in place."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.itemsize == 1:
        raise refusal(f"a pre-multiplied sum needs floats of 16 bits or more, not {tensor.dtype}")
    return tensor.mul_(factor.detach().reshape(()).to(tensor.device) if isinstance(factor, Tensor) else factor)


def memory(tensors: Sequence[Tensor], blocks: int = 1) -> Memory:
    """Dense tensors as one buffer, which keeps them alive.

    With `blocks`, each is cut into that many, and the buffer has the first block of all, then the second, and so on.
    """
    first = tensors[0]
    dtype = first.dtype
    if len(tensors) == 1:
        regions = [(first.data_ptr(), first.numel())]
    else:
        for tensor in tensors:
            if tensor.dtype != dtype or tensor.device != first.device:
                found = f"{dtype} on {first.device} and {tensor.dtype} on {tensor.device}"
                raise refusal(f"the tensors of a list must have one type and one device, not {found}")
        parts = [(tensor.data_ptr(), tensor.numel() // blocks) for tensor in tensors]
        regions = [(start + block * count * dtype.itemsize, count) for block in range(blocks) for start, count in parts]
    element = _ELEMENTS.get(dtype)
    if element is None:
        raise refusal(f"tensors of {dtype} cannot be sent")
    if first.is_cpu:
        return Memory(regions, element, None, tensors)
    if not first.is_cuda:
        raise refusal(f"allhands takes tensors on the CPU and on CUDA devices, not on {first.device}")
    device = first.get_device()
    return Memory(regions, element, (device, torch._C._cuda_getCurrentRawStream(device)), tensors)


def overlap(tensors: Sequence[Tensor]) -> bool:
    """Whether any two of these dense tensors share memory."""
    spans = sorted((tensor.data_ptr(), tensor.nbytes) for tensor in tensors if tensor.numel())
    return any(start + length > following for (start, length), (following, _) in pairwise(spans))


def _empty_like(tensor: Tensor) -> Tensor:
    if tensor.is_nested or tensor.is_quantized:
        raise refusal(f"{'nested' if tensor.is_nested else 'quantized'} tensors cannot be sent")
    if tensor.layout is not torch.strided:
        raise refusal(f"this call takes no {tensor.layout} tensor; all_reduce and broadcast take torch.sparse_coo")
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _may_repeat_elements(tensor: Tensor) -> bool:
    reach = 0
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += stride * (length - 1)
    return False
