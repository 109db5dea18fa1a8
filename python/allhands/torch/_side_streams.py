"""The **side streams**, on which a group's asynchronous calls run beside the program's kernels."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from allhands import _native
from allhands.torch._current_stream import current_stream, run_on
from allhands.torch._tensors import Span, Tensors, span
from allhands.torch._writers import NumberedCalls, WriterIndex


class SideStream:
    """That of one device."""

    def __init__(self, device: int, is_high_priority: bool) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device, priority=-1 if is_high_priority else 0)
        self.spare_events: list[torch.cuda.Event] = []
        # Allocating, and the first copy, may wait for a stream that is waiting for peers. So no later call does them.
        self._copy_stream, self._copy = torch.cuda.Stream(device), _byte_copy(device)
        run_on(self._copy_stream, device, self._copy)

    def record(self, stream: torch.cuda.Stream) -> torch.cuda.Event:
        """An event behind the work so far on `stream`, which is of this device. Making one takes longer than that."""
        try:
            event = self.spare_events.pop()
        except IndexError:
            event = torch.cuda.Event()
        event.record(stream)
        return event

    def follow(self, earlier: torch.cuda.Stream, later: torch.cuda.Stream) -> None:
        """Makes the `later` stream wait for the work so far of the `earlier`."""
        event = self.record(earlier)
        event.wait(later)
        # A wait is for what its event held at the time, so the event can be recorded again at once.
        self.spare_events.append(event)

    def behind_copy(self) -> torch.cuda.Stream:
        """A stream that follows this one's work so far, and then copies one byte to the host.

        While a stream waits for an event that follows a kernel, its process keeps its turn on the device, for up to
        2 ms. Peers that share the device cannot run meanwhile. If the event follows a copy, the turn is given up.
        """
        self.follow(self.stream, self._copy_stream)
        run_on(self._copy_stream, self.device, self._copy)
        return self._copy_stream


class SideCall:
    """A call on a side stream. It has the methods of an event at its end, and gives its own back once it is done."""

    def __init__(self, call: _native.Work[Any], written: list[Span], side: SideStream, lock: threading.RLock) -> None:
        self.call, self.written, self._side, self._lock = call, written, side, lock
        self.stream = side.behind_copy() if call._takes_turns else side.stream
        """It is behind the call."""
        self._end: torch.cuda.Event | None = side.record(self.stream)

    def wait(self, stream: torch.cuda.Stream) -> None:
        with self._lock:
            if self._end is not None:
                self._end.wait(stream)

    def query(self) -> bool:
        return self.call.is_done()

    def give_event_back(self) -> None:
        end, self._end = self._end, None
        if end is not None:
            self._side.spare_events.append(end)


class SideStreams:
    def __init__(self, is_high_priority: bool) -> None:
        self._is_high_priority = is_high_priority
        self._sides: dict[int, SideStream] = {}
        self._calls: NumberedCalls[SideCall] = NumberedCalls()
        self._writers = WriterIndex(self._calls, lambda side_call: side_call.written)
        # A signal handler may come back in.
        self._lock = threading.RLock()

    def fork(self, device: int) -> torch.cuda.Stream:
        """The side stream of `device`, which has been made to wait for the current stream's work so far."""
        side = self._sides.get(device)
        if side is None:
            side = self._sides.setdefault(device, SideStream(device, self._is_high_priority))
        side.follow(current_stream(device), side.stream)
        return side.stream

    def add(self, device: int, call: _native.Work[Any], outputs: Tensors) -> SideCall:
        """`call` is the last that has been put on the side stream of `device`."""
        side_call = SideCall(call, [span(output) for output in outputs], self._sides[device], self._lock)
        with self._lock:
            while self._calls and (oldest := self._calls[0]).call.is_done():
                self._calls.remove_oldest(oldest)
                oldest.give_event_back()
            self._calls.add(side_call)
        return side_call

    def await_writes(self, tensor: Tensor) -> None:
        """Makes the current stream, which is about to read `tensor`, wait for the calls here that write it."""
        # A graph cannot wait for work outside it, and torch finishes that work before it captures.
        if not (self._calls and tensor.is_cuda) or torch.cuda.is_current_stream_capturing():
            return
        with self._lock:
            if (writer := self._calls.get(self._writers.last(span(tensor)))) is not None:
                writer.wait(current_stream(tensor.get_device()))


@functools.cache
def _byte_copy(device: int) -> Callable[[], object]:
    """What queues such a copy on the current stream. Unlike tensors, storages work in and out of inference mode."""
    source = torch.empty(1, dtype=torch.uint8, device=torch.device("cuda", device))
    target = torch.empty(1, dtype=torch.uint8, device="cpu", pin_memory=True)
    return functools.partial(target.untyped_storage().copy_, source.untyped_storage(), non_blocking=True)
