"""The library's errors, as torch's users catch them."""

import torch.distributed as dist

from allhands import _errors

_TIMEOUT_HINT = "; the timeout is an argument of init_process_group and new_group"


class Error(_errors.Error, dist.DistBackendError):
    """An `allhands.Error` that is also torch's `DistBackendError`."""

    __module__ = "allhands.torch"


def from_library(message: str, kind: str, ranks: list[int]) -> Error:
    return Error(message + _TIMEOUT_HINT if kind == "timeout" else message, kind, ranks)


def refusal(message: str) -> Error:
    """For an argument that is refused before the call begins."""
    return Error(message, "invalid_argument")


def from_monitored_barrier(error: Error, rank: int, size: int, seconds: float) -> Error:
    """Puts in front of the library's text the phrases that programs match in torch's."""
    if rank == 0:
        text = f"Rank 0 {'timed out' if error.kind == 'timeout' else 'failed'} in monitoredBarrier."
    else:
        text = (
            f"Rank {rank} successfully reached monitoredBarrier, but received errors while waiting for send/recv from "
            f"rank 0 to rank {size - 1}."
        )
    if error.ranks:
        absent = ("Rank " if len(error.ranks) == 1 else "Ranks ") + ", ".join(map(str, error.ranks))
        text += f" {absent} failed to pass monitoredBarrier in {seconds * 1000:.0f} ms."
    return Error(f"{text} {str(error).removesuffix(_TIMEOUT_HINT)}", error.kind, error.ranks)
