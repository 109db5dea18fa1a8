"""Forms the group that `init_process_group` or `new_group` asks for."""

import dataclasses
import inspect
import os
import socket
import warnings
from typing import Any

import torch
import torch.distributed as dist

from allhands import Options, _native
from allhands._joining import join
from allhands._options import settings_of
from allhands.torch import _bases
from allhands.torch._collectives import Collectives
from allhands.torch._errors import from_library


@dataclasses.dataclass
class _Root:
    """A group that met in torch's store, and whose endpoint later groups of its ranks share."""

    backend: Collectives
    group: _native.Group
    ranks: dict[int, int]
    """For each of torch's global ranks in the group, its rank there."""
    options: Options


_roots: list[_Root] = []
os.register_at_fork(after_in_child=_roots.clear)


def create(request: Any, pg_options: object) -> Collectives:
    """`request` is torch's `_DistributedBackendOptions`."""
    if not isinstance(pg_options, Options | None):
        warnings.warn(f"allhands ignores pg_options of {type(pg_options)}; it takes allhands.Options", stacklevel=1)
    given = pg_options if isinstance(pg_options, Options) else Options()
    if _bases.Base is _bases.ProcessGroup:
        _warn_of_mixed_backends()

    ranks = list(request.global_ranks_in_group or range(request.group_size))
    _roots[:] = [root for root in _roots if root.backend.is_open and request.global_ranks_in_group]
    root = next((root for root in _roots if root.ranks.keys() >= set(ranks)), None)
    changes = {name: value for name, value in vars(given).items() if value is not None}
    options = dataclasses.replace(root.options if root else Options(), **{"name": None, "timeout": None, **changes})
    name = options.name or _name(request)
    is_ordered = bool(options.ordered_callbacks)
    # Torch passes its default when the program gave no timeout, and that must not hide ALLHANDS_TIMEOUT.
    timeout = None if request.timeout == dist.constants.default_pg_timeout else request.timeout

    # Other settings must agree between ranks, or belong to the endpoint. Meeting in the store sees to both.
    if root and changes.keys() <= {"name", "ordered_callbacks"}:
        seconds = request.timeout.total_seconds()
        if timeout is None and _is_set("ALLHANDS_TIMEOUT"):
            seconds = root.group.timeout
        parent = root.group.with_timeout(max(seconds, root.group.timeout))
        group = parent.subgroup([root.ranks[rank] for rank in ranks], name).with_timeout(seconds)
        return _bases.Base(group, is_ordered)

    connect_timeout = None if _is_set("ALLHANDS_CONNECT_TIMEOUT") else request.timeout
    settings = settings_of(Options(name=name, timeout=timeout, connect_timeout=connect_timeout)) | settings_of(options)
    group = join((request.group_rank, request.group_size, _Store(request.store)), settings, from_library)
    backend = _bases.Base(group, is_ordered)
    _roots.append(_Root(backend, group, {rank: index for index, rank in enumerate(ranks)}, options))
    return backend


class _Store:
    """One of torch's stores, as the library's rendezvous uses it."""

    def __init__(self, store: Any) -> None:
        self._store = store
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        self.local_address = _address_towards(store.host, store.port) if isinstance(store, dist.TCPStore) else None
        # A store at "localhost" proves nothing: torch's listens everywhere, and other hosts may use another name.
        self.is_confined_to_host = os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def set_if_absent(self, key: str, value: bytes) -> bytes:
        return bytes(self._store.compare_set(key, b"", value))

    def peek(self, key: str) -> bytes | None:
        return bytes(self._store.get(key)) if self._store.check([key]) else None


def _address_towards(host: str, port: int) -> str | None:
    """This host's address on the way to `host`. Connecting a UDP socket looks up the route, and sends nothing."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError:
        return None


def _name(request: Any) -> str | None:
    if not request.global_ranks_in_group:
        return None
    description = getattr(request, "group_desc", "undefined")
    return str(request.group_id if description in ("", "undefined") else description)


def _is_set(variable: str) -> bool:
    return bool(os.environ.get(variable, "").strip())


def _warn_of_mixed_backends() -> None:
    """Torch drops the rest of "cpu:allhands,cuda:nccl" without a word, and only its caller's frame has the string."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    backend = str(frame.f_locals.get("backend", "")) if frame else ""
    if len({pair.partition(":")[2] for pair in backend.split(",")}) > 1:
        warnings.warn(
            f'torch {torch.__version__} cannot mix a backend written in Python with another, so with "{backend}" '
            "allhands serves all devices; make a group for each backend with new_group",
            stacklevel=1,
        )
