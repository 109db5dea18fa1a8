"""Forms a group with an endpoint of its own, by meeting in one of torch's stores."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from datetime import timedelta

import torch.distributed as dist

from allhands import _native
from allhands._joining import join
from allhands._native import Group
from allhands._options import Options, settings_of
from allhands.torch import _variables
from allhands.torch._errors import Error, from_library
from allhands.torch._member import Origin
from allhands.torch._store import Store

_LEAST_SILENCE_SECONDS = 2.0


@dataclasses.dataclass(frozen=True)
class Request:
    origin: Origin
    rank: int
    size: int
    timeout: timedelta
    name: str | None = None
    global_ranks: Sequence[int] = ()
    """The members' ranks in torch's default group. There are none if this is a world of its own, default or not."""

    @property
    def has_no_timeout(self) -> bool:
        """Torch passes its default when the program gave no timeout, and that must not hide ALLHANDS_TIMEOUT."""
        return bool(self.timeout == dist.constants.default_pg_timeout)


def meet(request: Request) -> Group:
    store = Store(request.origin.store, request.rank, request.size)
    with settings_for(request) as settings:
        try:
            return join((request.rank, request.size, store), settings, from_library, uses_openmp=True)
        except Error:
            # Another rank may have given up first for this reason. The store itself may also be what failed.
            with contextlib.suppress(RuntimeError):
                store.look_for_gloo()
            if store.gloo_error is not None:
                raise store.gloo_error from None
            raise


@contextlib.contextmanager
def settings_for(request: Request) -> Iterator[dict[str, object]]:
    """The settings of the group that is asked for. Their files last until the block ends."""
    options, timeout = request.origin.options, None if request.has_no_timeout else request.timeout
    connect_timeout = None if _variables.value("ALLHANDS_CONNECT_TIMEOUT") else request.timeout
    settings = settings_of(Options(name=request.name, timeout=timeout, connect_timeout=connect_timeout))
    with contextlib.ExitStack() as files:
        if request.origin.gloo_variables is None:
            _variables.warn_if_gloo_tls_is_ignored(options.tls is not None)
        else:
            settings |= files.enter_context(_variables.gloo_settings(options.tls is not None))
            if not _variables.value("ALLHANDS_SILENCE_TIMEOUT"):
                # Gloo sits out a silent network for as long as its timeout.
                settings["silence_timeout"] = max(_timeout_seconds(request), _LEAST_SILENCE_SECONDS)
        yield settings | settings_of(options)


def _timeout_seconds(request: Request) -> float:
    """The timeout that the group will have."""
    variable = _variables.value("ALLHANDS_TIMEOUT") if request.has_no_timeout else None
    # Joining will say what is wrong with a bad one.
    with contextlib.suppress(ValueError, TypeError):
        return _native.parse_timeout(request.origin.options.timeout or variable or request.timeout)
    return 0.0
