"""Allreduce and broadcast of sparse COO tensors. Sizes travel before data, so both block."""

import torch
from torch import Tensor

from allhands._native import Group
from allhands.torch._errors import Error, refusal
from allhands.torch._tensors import Factor, dense_copy, memory, readable


def all_reduce(group: Group, tensor: Tensor, op: str, factor: Factor) -> None:
    """Gathers every rank's entries and adds them up, in the same order on all ranks."""
    if op not in ("sum", "avg"):
        raise refusal(f"all_reduce: sparse tensors can be summed or averaged, but {op} is not defined for them")
    if op == "avg" and not (tensor.is_floating_point() or tensor.is_complex()):
        raise refusal(f"all_reduce: a sparse average needs floats, not {tensor.dtype}")
    own = tensor.detach().coalesce()
    parts = [*readable([own.indices().t()]), *readable([own.values()], factor)]
    counts = _agree(group, own)
    indices, values = (_all_gather_rows(group, part, counts) for part in parts)
    # Coalescing on a GPU may add in any order, and so give ranks different bits.
    total = assemble(indices.t().cpu(), values.cpu(), own.shape).coalesce()
    replace(tensor, total / group.size if op == "avg" else total)


def broadcast(group: Group, tensor: Tensor, root: int) -> None:
    own = tensor.detach()
    counts = _agree(group, own)
    parts = [own._indices().t(), own._values()]
    if group.rank == root:
        parts = readable(parts)
    else:
        parts = [part.new_empty((counts[root], *part.shape[1:])) for part in parts]
    is_coalesced = torch.tensor(own.is_coalesced(), device="cpu")
    for part in (*parts, is_coalesced):
        group.broadcast(memory([part]), root)
    if group.rank != root:
        replace(tensor, assemble(parts[0].t(), parts[1], own.shape)._coalesced_(bool(is_coalesced)))


def _agree(group: Group, tensor: Tensor) -> list[int]:
    """Returns every rank's number of entries, having checked that the shapes are the same."""
    own = torch.tensor([tensor._nnz(), tensor.sparse_dim(), *tensor.shape], device="cpu")
    everyone = own.new_empty(group.size, len(own))
    group.all_gather(memory([own]), memory([everyone]))
    rows = everyone.tolist()
    for rank, row in enumerate(rows):
        if row[1:] != rows[0][1:]:
            sides = (f"rank {r} has shape {tuple(rows[r][2:])} with {rows[r][1]} sparse dimensions" for r in (0, rank))
            raise Error(f"the sparse tensors differ between ranks: {', '.join(sides)}", "mismatch", (0, rank))
    return [row[0] for row in rows]


def _all_gather_rows(group: Group, own: Tensor, counts: list[int]) -> Tensor:
    everyone = own.new_empty((sum(counts), *own.shape[1:]))
    group.all_gather(memory([own]), memory([everyone]), [count * own.shape[1:].numel() for count in counts])
    return everyone


def assemble(indices: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    # The indices come from peers, and one that is out of range would have torch write outside the tensor.
    return torch.sparse_coo_tensor(dense_copy(indices), values, shape, device=values.device, check_invariants=True)


def replace(tensor: Tensor, result: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(result)
