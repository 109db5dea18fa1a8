"""What a group needs to put its calls on CUDA streams and into graphs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from allhands._native import Group
from allhands.torch._completer import completer


class Streams:
    def __init__(self, group: Group) -> None:
        self.is_ordered = group._is_stream_ordered
        self._group = group
        self._graphs: Group | None = None
        """The group whose calls are captured, from the first capture on."""
        self._sides: dict[int, torch.cuda.Stream] = {}
        """For each device, the stream on which asynchronous calls run beside the program's kernels."""
        self._devices: set[int] = set()

    def groups(self) -> Iterator[Group]:
        yield self._group
        if self._graphs is not None:
            yield self._graphs

    def for_graphs(self, timeout: float) -> Group:
        """The first use forms it, and so waits until all ranks are capturing."""
        if self._graphs is None:
            self._graphs = self._group._for_graphs()
        return self._graphs.with_timeout(timeout)

    def choose(self, device: int, *, is_beside: bool) -> torch.cuda.Stream:
        """The stream for a call: the current one, or one beside it that has been made to wait for its work so far."""
        self._devices.add(device)
        completer.abort_on_ctrl_c(self)
        current = torch.cuda.current_stream(device)
        if not is_beside:
            return current
        if device not in self._sides:
            self._sides[device] = torch.cuda.Stream(device)
        self._sides[device].wait_stream(current)
        return self._sides[device]

    def join(self, tensor: Tensor) -> None:
        """Makes the current stream, which is about to read `tensor`, wait for the calls that run beside it."""
        side = self._sides.get(tensor.get_device()) if self._sides else None
        # A graph cannot wait for work outside it, and torch finishes that work before it captures.
        if side is not None and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(tensor.get_device()).wait_stream(side)

    def is_busy(self) -> bool:
        """Whether a call that was queued or replayed may be unfinished."""
        return bool(self._devices) and any(group._has_started_calls() for group in self.groups())

    def abort(self, reason: str) -> None:
        for group in self.groups():
            group.abort(reason)

    def synchronize(self) -> None:
        """Waits for the devices that have had calls. Nothing less would do, since a replay can be on any stream."""
        for device in list(self._devices):
            torch.cuda.synchronize(device)

    def close_graphs(self, *, finishes_replays: bool) -> None:
        if self._graphs is not None:
            try:
                if finishes_replays:
                    self.synchronize()
            finally:
                self._graphs.close()
