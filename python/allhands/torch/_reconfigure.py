"""The group that `enable_reconfigure` asks for, whose members are named anew by each `dist._reconfigure`."""

import contextlib
import dataclasses
import secrets
from typing import Any

import torch
import torch.distributed as dist

from allhands import _native
from allhands._joining import join
from allhands.torch._bases import ProcessGroup
from allhands.torch._collectives import Collectives
from allhands.torch._errors import Error, from_library, refusal
from allhands.torch._meeting import Request, settings_for
from allhands.torch._member import warning_of_errors
from allhands.torch._store import Store
from allhands.torch._work import FINISHED, Work

_SCHEME = "allhands"
_CLOSING_SECONDS = 1.0


class Reconfigurable(ProcessGroup):
    """It is the whole process group, since a `Backend` in Python cannot change its rank or size.

    A handle has an address that its process has reserved. The ranks meet at that of their new rank 0, so torch's store
    plays no part.
    """

    supports_reconfigure = True

    def __init__(self, request: Request) -> None:
        # As on Gloo, it has the rank and size that were asked for, and makes no call until it is reconfigured.
        self._request = request = dataclasses.replace(request, name=request.origin.options.name or request.name)
        store = Store(request.origin.store, request.rank, request.size)
        with settings_for(request) as settings:
            self._reservation = _native.Reservation(store.local_address, settings, from_library)
            alone = join((0, 1, store), settings, from_library, uses_openmp=True)
        alone.abort("it has enable_reconfigure, and must be reconfigured before its first call")
        super().__init__(alone, request.origin)
        self._rank, self._size = request.rank, request.size
        self._handle = f"{_SCHEME} {self._reservation.address} {secrets.token_hex(8)}"
        self._used_uuids: set[int] = set()

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    getRank, getSize = rank, size

    @property
    def _device_types(self) -> list[torch.device]:
        # Torch would attach its flight recorder to a new group that has any, and that needs a `Backend`.
        return super()._device_types if self._used_uuids else []

    def get_reconfigure_handle(self) -> str:
        return self._handle

    def reconfigure(self, opts: Any) -> Work:
        """Blocks until the new group has formed. If that fails, so does every call until a later one forms."""
        handles = opts.handles if isinstance(opts.handles, list) else sorted(opts.handles)
        self._check(opts.uuid, handles)
        self._used_uuids.add(opts.uuid)
        rank, timeout = handles.index(self._handle), self.options._timeout
        _, address, _ = handles[0].split()
        self._leave()

        with settings_for(dataclasses.replace(self._request, timeout=timeout)) as settings:
            settings["run"] = str(opts.uuid)
            if opts.timeout is not None:
                settings["connect_timeout"] = opts.timeout
            self._reservation.lend(rank == 0)
            try:
                group = join((rank, len(handles), address), settings, from_library, uses_openmp=True)
            finally:
                self._reservation.lend(False)
        options = self._options
        Collectives.__init__(self, group, self.origin)
        self._options = options
        self._kept.clear()
        if self is dist.group.WORLD:
            dist.distributed_c10d._world.pg_group_ranks[self] = {rank: rank for rank in range(self._size)}
        return FINISHED

    def _check(self, uuid: int, handles: list[str]) -> None:
        if not self.is_open:
            raise Error("reconfigure: the process group has been destroyed", "closed")
        if uuid in self._used_uuids:
            raise refusal(f"reconfigure: the uuid {uuid} was already used")
        for handle in handles:
            if len(words := handle.split()) != 3 or words[0] != _SCHEME:
                raise refusal(f"reconfigure: {handle[:100]!r} is not a handle of allhands; all ranks must use it")
        if len(set(handles)) < len(handles):
            raise refusal("reconfigure: a handle is listed twice")
        if self._handle not in handles:
            raise refusal("reconfigure: this rank's own handle is not among those given")

    def _leave(self) -> None:
        """Closes the group. It aborts only if calls are unfinished, since that fails a slower rank's last call too."""
        # A queued call has returned long before it ends, so the program does not know that it is unfinished.
        has_queued = bool(self._streams.devices)
        if not self._do_calls_end_within(_CLOSING_SECONDS if has_queued else 0):
            self._streams.abort("it is being reconfigured")
        self._own_messages.fail_all(Error(f"rank {self._rank} has reconfigured the group", "aborted", [self._rank]))
        for group in self._streams.groups():
            with warning_of_errors() if has_queued else contextlib.suppress(Error):
                group.with_timeout(_CLOSING_SECONDS).close()
