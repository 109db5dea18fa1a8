"""NumPy arrays that the other ranks of a host read where they lie."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from allhands._native import SharedBytes

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


def shared_array(shape: int | Sequence[int], dtype: "DTypeLike" = float) -> "NDArray[Any]":
    """As `numpy.zeros`, in memory that collectives need not copy for the other ranks of this host.

    Any call takes it or a contiguous view of it, whatever arrays the other ranks pass, and gives the same bits. Where
    the system cannot share memory it is an ordinary array. A forked child keeps its own writes, but on other pages sees
    its parent's later ones.
    """
    import numpy

    # It has NumPy check the shape, and takes no memory.
    pattern = numpy.broadcast_to(numpy.zeros((), dtype), shape)
    if pattern.dtype.hasobject:
        raise TypeError("an array of Python objects holds addresses, which mean nothing to another rank")
    return numpy.ndarray(pattern.shape, pattern.dtype, memoryview(SharedBytes(pattern.nbytes)))
