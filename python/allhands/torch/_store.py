"""One of torch's stores, as the library's rendezvous uses it."""

import itertools
import socket
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from allhands.torch._errors import Error

_GLOO_LOOK_SECONDS = 1.0
_RANKS_PER_LOOK = 16


class Store:
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        self.local_address = _address_towards(store.host, store.port) if isinstance(store, dist.TCPStore) else None
        # Gloo needs only `set`, `get` and `wait`, so a store that is written in Python may have no more.
        self._can_compare, self._can_check = _has(store, "compare_set"), _has(store, "check")
        self._ranks_to_look_at = itertools.cycle(range(size))
        self._next_look = time.monotonic() + _GLOO_LOOK_SECONDS
        self.gloo_error: Error | None = None
        """Set once other ranks have been found to use the real Gloo."""

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def set_if_absent(self, key: str, value: bytes) -> bytes:
        if self._can_compare:
            return bytes(self._store.compare_set(key, b"", value))
        # Two writers race only if two processes claim one rank, or a rank gives up. The group fails either way.
        if (standing := self._get(key)) is not None:
            return standing
        self._store.set(key, value)
        return self._get(key) or value

    def peek(self, key: str) -> bytes | None:
        value = self._get(key)
        if value is None and time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _GLOO_LOOK_SECONDS
            self.look_for_gloo()
            if self.gloo_error is not None:
                raise self.gloo_error
        return value

    def look_for_gloo(self) -> None:
        """Looks whether the next few ranks have left Gloo's key. They would wait for ours until their timeout."""
        ranks = itertools.islice(self._ranks_to_look_at, min(self._size, _RANKS_PER_LOOK))
        found = sorted(rank for rank in ranks if self._has_gloo_key(rank))
        # This rank writes no such key. If it has one, they are all of an earlier group.
        if found and not self._has_gloo_key(self._rank):
            who = f"rank {found[0]} uses" if len(found) == 1 else f"ranks {', '.join(map(str, found))} use"
            text = (
                f"{who} the real Gloo, but rank {self._rank} uses allhands, and the two cannot form a group; "
                "give all ranks ALLHANDS_REPLACE_GLOO=1, with allhands installed and TORCH_DEVICE_BACKEND_AUTOLOAD "
                "not 0, or give it to none"
            )
            self.gloo_error = Error(text, "settings", found)

    def _has_gloo_key(self, rank: int) -> bool:
        return self._get(f"0/{rank}") is not None

    def _get(self, key: str) -> bytes | None:
        if self._can_check:
            return bytes(self._store.get(key)) if self._store.check([key]) else None
        try:
            self._store.wait([key], timedelta(milliseconds=1))
        except Exception:
            # Each store has its own way to say that the time is up.
            return None
        return bytes(self._store.get(key)) or None


def _has(store: object, method: str) -> bool:
    classes = type(store).__mro__
    is_torchs = isinstance(store, dist.TCPStore | dist.FileStore | dist.HashStore)
    return is_torchs or any(method in vars(subclass) for subclass in classes[: classes.index(dist.Store)])


def _address_towards(host: str, port: int) -> str | None:
    """This host's address on the way to `host`. Connecting a UDP socket looks up the route, and sends nothing."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError:
        return None
