"""What a group needs to put its calls on CUDA streams and into graphs."""

import functools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from allhands import _native
from allhands._native import Group
from allhands.torch._completer import completer
from allhands.torch._tensors import Span, Tensors, span
from allhands.torch._writers import WriterIndex

_T = TypeVar("_T")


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
        self._copiers: dict[int, tuple[torch.cuda.Stream, Callable[[], object]]] = {}
        self._spare_events: defaultdict[int, list[torch.cuda.Event]] = defaultdict(list)
        self._side_calls: deque[_SideCall] = deque()
        self._side_call_count = 0
        self._side_writers = WriterIndex(self._side_calls, lambda side_call: side_call.written)
        # A signal handler may come back in.
        self._lock = threading.RLock()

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
        self.devices.add(device)
        completer.abort_on_ctrl_c(self)

    def side_stream(self, device: int) -> torch.cuda.Stream:
        """It has been made to wait for the current stream's work so far."""
        if device not in self._side_streams:
            priority = -1 if self._group._has_high_priority_streams else 0
            self._side_streams[device] = torch.cuda.Stream(device, priority=priority)
        side, spare_events = self._side_streams[device], self._spare_events[device]
        # A wait is for what its event held at the time, so the event can be recorded again at once.
        event = current_stream(device).record_event(spare_events.pop() if spare_events else None)
        side.wait_event(event)
        spare_events.append(event)
        return side

    def behind_copy(self, side: torch.cuda.Stream) -> torch.cuda.Stream:
        """A stream that follows the work so far on `side`, and then copies one byte to the host.

        A process whose stream waits for an event behind a kernel keeps its turn on the device, and so idles it for 2 ms
        if that kernel needs another process's. Behind a copy, it gives its turn up.
        """
        device = side.device_index
        if device not in self._copiers:
            self._copiers[device] = torch.cuda.Stream(device), _byte_copy(device)
        stream, copy = self._copiers[device]
        stream.wait_stream(side)
        run_on(stream, device, copy)
        return stream

    def add_side_call(self, call: _native.Work[Any], outputs: Tensors, end: torch.cuda.Event) -> None:
        side_call = _SideCall(call, [span(output) for output in outputs], end)
        with self._lock:
            while self._side_calls and self._side_calls[0].call.is_done():
                self._side_calls.popleft()
            self._side_call_count += 1
            self._side_calls.append(side_call)

    def await_writes(self, tensor: Tensor) -> None:
        """Makes the current stream, which is about to read `tensor`, wait for the side stream's calls that write it."""
        # A graph cannot wait for work outside it, and torch finishes that work before it captures.
        if not (self._side_calls and tensor.is_cuda) or torch.cuda.is_current_stream_capturing():
            return
        with self._lock:
            count = self._side_call_count
            age = count - self._side_writers.last(span(tensor), count)
            if age <= len(self._side_calls):
                current_stream(tensor.get_device()).wait_event(self._side_calls[-age].end)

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


def current_stream(device: int) -> torch.cuda.Stream:
    """As torch's, which takes several microseconds to make a new object each time."""
    return _current_stream(device, torch._C._cuda_getCurrentStream(device))


def run_on(stream: torch.cuda.Stream, device: int, function: Callable[[], _T]) -> _T:
    """Calls `function` as in `torch.cuda.stream(stream)`, in a fraction of the time."""
    # Setting a stream also makes its device the current one.
    if device != torch.cuda.current_device():
        with torch.cuda.stream(stream):
            return function()
    previous = current_stream(device)
    try:
        torch.cuda.set_stream(stream)
        return function()
    finally:
        torch.cuda.set_stream(previous)


def _byte_copy(device: int) -> Callable[[], object]:
    """What queues such a copy on the current stream. Unlike tensors, storages work in and out of inference mode."""
    source = torch.empty(1, dtype=torch.uint8, device=torch.device("cuda", device))
    target = torch.empty(1, dtype=torch.uint8, device="cpu", pin_memory=True)
    return functools.partial(target.untyped_storage().copy_, source.untyped_storage(), non_blocking=True)


@functools.lru_cache(maxsize=256)
def _current_stream(device: int, identity: object) -> torch.cuda.Stream:
    """`identity` is torch's for the stream that is current now."""
    return torch.cuda.current_stream(device)
