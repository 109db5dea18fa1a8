"""How a rank joins its job, and leaves it at exit."""

import atexit
import sys
from collections.abc import Callable

from allhands import _native
from allhands._errors import Error
from allhands._native import Group
from allhands._options import Options, settings_of

after_closing: list[Callable[[], None]] = []
"""What to do at exit, once every call has ended."""


def from_env(options: Options | None = None) -> Group:
    """Joins the job that `allhands run`, torchrun, mpirun, srun or Kubernetes started this process in."""
    return join(None, settings_of(options), Error)


def connect(rank: int, size: int, address: str, options: Options | None = None) -> Group:
    """Joins a group of `size` ranks, which meet at `address`: the "host:port" where rank 0 listens."""
    return join((rank, size, address), settings_of(options), Error)


def join(
    place: "tuple[int, int, str | _native._Store] | None",
    settings: dict[str, object],
    errors: Callable[[str, str, list[int]], Exception],
) -> Group:
    """Forms a group that will be closed at exit."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() and multiprocessing.get_start_method(True) != "spawn":
        # Its forked children leave without running `atexit`.
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)
    return _native.connect(place, settings, errors)


@atexit.register
def _close_all() -> None:
    """Closes the groups that are still open, so that peers do not take this rank for dead."""
    has_crashed = hasattr(sys, "last_value")
    for complaint in _native.close_all(not has_crashed):
        if not has_crashed:
            print(f"allhands: warning: {complaint}", file=sys.stderr)
    for step in after_closing:
        step()
