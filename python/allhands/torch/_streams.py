"""What a group needs to put its calls on CUDA streams and into graphs."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from allhands import _native
from allhands._native import Group
from allhands.torch._completer import completer
from allhands.torch._tensors import Span, Tensors, span


class _SideCall(NamedTuple):
    call: _native.Work[Any]
    written: list[Span]
    end: torch.cuda.Event


class Streams:
    """A **side stream** is one on which a device's asynchronous calls run beside the program's kernels."""

    def __init__(self, group: Group) -> None:
        self.is_ordered = group._is_stream_ordered
        self._group = group
        self.graphs: Group | None = None
        """The group whose calls are captured, from the first capture on."""
        self.devices: set[int] = set()
        """Those that have had calls queued or captured."""
        self._side_streams: dict[int, torch.cuda.Stream] = {}
        self._side_calls: deque[_SideCall] = deque()

    def groups(self) -> Iterator[Group]:
        yield self._group
        if self.graphs is not None:
            yield self.graphs

    def for_graphs(self, timeout: float) -> Group:
        """The first use forms it, and so waits until all ranks are capturing."""
        if self.graphs is None:
            self.graphs = self._group._for_graphs()
        return self.graphs.with_timeout(timeout)

    def note_use(self, device: int) -> None:
        self.devices.add(device)
        completer.abort_on_ctrl_c(self)

    def side_stream(self, device: int) -> torch.cuda.Stream:
        """It has been made to wait for the current stream's work so far."""
        if device not in self._side_streams:
            self._side_streams[device] = torch.cuda.Stream(device)
        self._side_streams[device].wait_stream(torch.cuda.current_stream(device))
        return self._side_streams[device]

    def add_side_call(self, call: _native.Work[Any], outputs: Tensors, end: torch.cuda.Event) -> None:
        while self._side_calls and self._side_calls[0].call.is_done():
            self._side_calls.popleft()
        self._side_calls.append(_SideCall(call, [span(output) for output in outputs], end))

    def await_writes(self, tensor: Tensor) -> None:
        """Makes the current stream, which is about to read `tensor`, wait for the side stream's calls that write it."""
        # A graph cannot wait for work outside it, and torch finishes that work before it captures.
        if not (self._side_calls and tensor.is_cuda) or torch.cuda.is_current_stream_capturing():
            return
        start, end = span(tensor)
        for side_call in reversed(self._side_calls.copy()):
            if any(other_start < end and start < other_end for other_start, other_end in side_call.written):
                return torch.cuda.current_stream(tensor.get_device()).wait_event(side_call.end)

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
