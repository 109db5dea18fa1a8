"""Torch's reductions in terms of the library's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from allhands.torch._errors import refusal
from allhands.torch._tensors import Factor, Tensors

_NAMES = {
    "SUM": "sum",
    "AVG": "avg",
    "PRODUCT": "product",
    "MIN": "min",
    "MAX": "max",
    "BAND": "bit-and",
    "BOR": "bit-or",
    "BXOR": "bit-xor",
}
OPS: list[tuple[Any, str]] = [(getattr(c10d.ReduceOp, theirs), ours) for theirs, ours in _NAMES.items()]
_NAMES_BY_VALUE = {op.value: name for op, name in OPS}

_LOCAL: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "bit-and": torch.bitwise_and,
    "bit-or": torch.bitwise_or,
    "bit-xor": torch.bitwise_xor,
}


def reduction(opts: Any) -> tuple[str, Factor]:
    """The library's name for the op in `opts`, and what to multiply the input by."""
    op = opts.reduceOp
    name = _NAMES_BY_VALUE.get(op.op.value)
    if name is not None:
        return name, None
    if op.op != c10d.ReduceOp.PREMUL_SUM:
        raise refusal(f"{op.op} is not a reduction")
    # Only the pickled form has the factor in every version of torch.
    return "sum", op.__getstate__()[1]


def reduce_locally(tensors: Tensors, op: str) -> Tensor:
    """Reduces one rank's several tensors to a new one, which then stands for them all in a call with `op`."""
    first = tensors[0]
    if any(
        (tensor.shape, tensor.dtype, tensor.layout) != (first.shape, first.dtype, first.layout) for tensor in tensors
    ):
        raise refusal("all_reduce: the tensors of a list must have one shape, type and layout")
    if op == "avg" and not (first.is_floating_point() or first.is_complex()):
        raise refusal(f"all_reduce: an average of several tensors for each rank needs floats, not {first.dtype}")
    total = functools.reduce(_LOCAL["sum" if op == "avg" else op], (t.detach().to(first.device) for t in tensors))
    return total / len(tensors) if op == "avg" else total
