"""How a rank joins its job, and leaves it at exit."""

import atexit
import dataclasses
import sys
from collections.abc import Callable
from datetime import timedelta
from os import PathLike

from allhands import _native
from allhands._errors import Error
from allhands._native import Group

_Path = str | PathLike[str]

after_closing: list[Callable[[], None]] = []
"""What to do at exit, once every call has ended."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """A group's settings, which torch takes as `pg_options`.

    A field that is None stays as its `ALLHANDS_*` variable has it. `docs/configuration.md` says what each means.
    """

    __module__ = "allhands"

    name: str | None = None
    timeout: float | timedelta | str | None = None
    """Seconds, or text such as "90s"."""
    connect_timeout: float | timedelta | str | None = None
    transport: str | None = None
    algorithm: str | None = None
    reproducible: bool | None = None
    cache_entries: int | None = None
    pinned_memory: int | str | None = None
    """Bytes, or text such as "64MiB"."""
    high_priority_streams: bool | None = None
    threads: int | None = None
    streams: int | None = None
    bf16_between_hosts: bool | None = None
    interface: str | None = None
    advertise: str | None = None
    ports: tuple[int, int] | None = None
    """The first and the last."""
    token: str | None = dataclasses.field(default=None, repr=False)
    tls: tuple[_Path, _Path, _Path] | None = None
    """The PEM files of the certificate, the key and the authority."""
    tuning: _Path | None = None
    timing: bool | None = None
    flight_recorder: _Path | None = None
    """A directory, as is `timeline`."""
    timeline: _Path | None = None
    ordered_callbacks: bool | None = None
    """For torch only: `get_future` waits for the call, so that callbacks run in program order on every rank."""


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


def settings_of(options: Options | None) -> dict[str, object]:
    """The fields that are set, and that the library reads."""
    fields = vars(options or Options()).items()
    return {name: value for name, value in fields if value is not None and name != "ordered_callbacks"}


@atexit.register
def _close_all() -> None:
    """Closes the groups that are still open, so that peers do not take this rank for dead."""
    has_crashed = hasattr(sys, "last_value")
    for complaint in _native.close_all(not has_crashed):
        if not has_crashed:
            print(f"allhands: warning: {complaint}", file=sys.stderr)
    for step in after_closing:
        step()
