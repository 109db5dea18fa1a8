"""Makes up for what torch does not pass on between C++ and a `Backend` that is written in Python.

A program never gets the `Work` that such a backend returns. It gets a C++ wrapper, which passes on only some methods,
and answers the others as if the call were unfinished and well. So those methods of torch's class are replaced by ones
that look for our `Work` inside, and leave any other as it was.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

_UNKNOWN_OP_TYPE = 100
_NEVER_PASSED_ON = ["is_success", "exception", "_get_op_type", "_get_sequence_number", "timeout"]
_PASSED_ON_BY_LATER_VERSIONS = [
    "is_completed",
    "result",
    "source_rank",
    "_source_rank",
    "get_future_result",
    "block_current_stream",
]

_get_op_type = dist.Work._get_op_type  # type: ignore[attr-defined]


class _Search(threading.local):
    found: list[dist.Work] | None = None


_search = _Search()


def identify(work: dist.Work) -> bool:
    """Our `get_future` calls this first. If it is true, the caller only wants to know which `Work` it has reached."""
    if _search.found is None:
        return False
    _search.found.append(work)
    return True


@functools.cache
def install() -> None:
    class Completed(dist.Work):
        def is_completed(self) -> bool:
            return True

    is_incomplete = not dist.Work.is_completed(Completed())
    for name in _NEVER_PASSED_ON + (_PASSED_ON_BY_LATER_VERSIONS if is_incomplete else []):
        setattr(dist.Work, name, _passing_on(name, getattr(dist.Work, name)))
    if is_incomplete:
        dist.ProcessGroup.split_group = _dropping_placeholders(dist.ProcessGroup.split_group)  # type: ignore[method-assign]


def _passing_on(name: str, original: Any) -> Any:
    if isinstance(original, property):
        return property(lambda work: getattr(ours, name) if (ours := _inside(work)) else original.__get__(work))

    @functools.wraps(original)
    def method(work: dist.Work) -> Any:
        ours = _inside(work)
        return getattr(ours, name)() if ours else original(work)

    return method


def _inside(work: dist.Work) -> dist.Work | None:
    """Our `Work` in torch's wrapper, if there is one.

    It is found by calling `get_future`, which alone is passed on in every version, and does no harm to another `Work`.
    """
    # Those of torch's own backends know their type.
    if type(work) is not dist.Work or _get_op_type(work) != _UNKNOWN_OP_TYPE:
        return None
    found: list[dist.Work] = []
    _search.found = found
    try:
        with contextlib.suppress(RuntimeError):
            work.get_future()
    finally:
        _search.found = None
    return found[0] if found else None


def _dropping_placeholders(split_group: Callable[..., Any]) -> Callable[..., Any]:
    """These versions crash if `split` returns None to a rank outside the new group, so ours returns a placeholder."""

    @functools.wraps(split_group)
    def method(parent: dist.ProcessGroup, ranks: list[int], *arguments: Any, **named: Any) -> Any:
        child = split_group(parent, ranks, *arguments, **named)
        return child if parent.rank() in ranks else None

    method.drops_placeholders = True  # type: ignore[attr-defined]
    return method


def needs_placeholder() -> bool:
    """Whether `split` must return a backend even to a rank outside the new group."""
    return hasattr(dist.ProcessGroup.split_group, "drops_placeholders")
