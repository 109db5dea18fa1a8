"""What a group needs to put its calls on CUDA streams and into graphs."""

from collections.abc import Iterator

import torch

from allhands._native import Group
from allhands.torch._completer import completer
from allhands.torch._side_streams import SideStreams


class Streams:
    def __init__(self, group: Group) -> None:
        self.is_ordered = group._is_stream_ordered
        self.sides = SideStreams(group._has_high_priority_streams)
        self._group = group
        self.graphs: Group | None = None
        """The group whose calls are captured, from the first capture on."""
        self.devices: set[int] = set()
        """Those that have had calls queued or captured."""

    def groups(self) -> Iterator[Group]:
        yield self._group
        if self.graphs is not None:
            yield self.graphs

    def for_graphs(self, timeout: float) -> Group:
        """The first use forms it, and so waits until all ranks are capturing."""
        if self.graphs is None:
            self.graphs = self._group._for_graphs()
        return self.graphs.with_timeout(timeout)

    def check_replays(self) -> None:
        """Every call does this, since nothing else would tell the program that a replay has failed."""
        if self.graphs is not None:
            self.graphs.check()

    def note_use(self, device: int) -> None:
        if device not in self.devices:
            completer.abort_on_ctrl_c(self)
            self.devices.add(device)
        completer.listen()

    def call_awaiting_peers(self) -> tuple[int, int] | None:
        """Something that identifies the queued or replayed call that is waiting for a peer, if there is one."""
        for index, group in enumerate(self.groups()):
            if group._has_started_calls() and (stats := group.stats()).waiting_for:
                return index, sum(each.calls for each in stats.calls.values())
        return None

    def is_busy(self) -> bool:
        """Whether a call that was queued or replayed may be unfinished."""
        return bool(self.devices) and any(group._has_started_calls() for group in self.groups())

    def abort(self, reason: str) -> None:
        for group in self.groups():
            group.abort(reason)

    def synchronize(self) -> None:
        """Waits for the devices that have had calls. Nothing less would do, since a replay can be on any stream."""
        for device in list(self.devices):
            torch.cuda.synchronize(device)

    def close_graphs(self, *, finishes_replays: bool) -> None:
        if self.graphs is not None:
            try:
                if finishes_replays:
                    self.synchronize()
            finally:
                self.graphs.close()
