"""The exception that calls raise."""

from collections.abc import Iterable
from typing import Any


class Error(RuntimeError):
    """Why a call failed.

    After the kind "invalid_argument" the group is as it was, and after "left" the other ranks can still send and
    receive. Other errors are sticky: every later call repeats the cause, and the survivors go on in a subgroup.

    Attributes:
        kind: What went wrong, such as "died", "timeout", "mismatch", "left" or "aborted": the name of Rust's
            `ErrorKind` in snake case.
        ranks: The ranks at fault, numbered within the group that was called.
    """

    __module__ = "allhands"

    def __init__(self, message: str, kind: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.kind = kind
        self.ranks = tuple(ranks)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.kind, self.ranks)
