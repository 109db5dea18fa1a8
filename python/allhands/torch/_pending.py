"""Keeps a group's started collectives in order, where this package touches their tensors itself.

The library runs calls one after another, so calls on the same memory need no care while it does all the reading and
writing. But a tensor that is not dense, or must be scaled, is copied when its call is made, and copied back after the
call has ended. Those copies must keep their place in the order too.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Protocol

from torch import Tensor

from allhands.torch._tensors import Span, span
from allhands.torch._writers import NumberedCalls, WriterIndex


class Started(Protocol):
    """A collective that was started."""

    written: list[Span]
    """The memory of its outputs."""
    copied_back: list[Span]
    """The part of that which is written after the library's call has ended."""

    def has_ended(self) -> bool:
        """Whether the library's call has ended."""

    def settle_alone(self) -> None:
        """Waits for the library's call, and does what is left to do. It may be repeated."""


class Pending:
    """The started collectives whose outputs may not be written yet, oldest first. They are numbered from 0."""

    def __init__(self, await_queued: Callable[[Tensor], None]) -> None:
        """The calls that are queued on streams are not among these, and `await_queued` orders a copy behind them."""
        self.calls: NumberedCalls[Started] = NumberedCalls()
        self._await_queued = await_queued
        # A signal handler may come back in.
        self._lock = threading.RLock()
        self._last_to_copy_back = -1
        self._writers = WriterIndex(self.calls, lambda call: call.written)
        self._copy_back_writers = WriterIndex(self.calls, lambda call: call.copied_back)

    def add(self, call: Started) -> int:
        """Returns its number."""
        with self._lock:
            number = self.calls.add(call)
            if call.copied_back:
                self._last_to_copy_back = self.calls.added - 1
        return number

    def settle(self, last: int | None = None) -> None:
        """Waits until the outputs are written of all calls up to the number `last`, or so far."""
        last = self.calls.added - 1 if last is None else last
        while (oldest := self._oldest(last)) is not None:
            oldest.settle_alone()
            with self._lock:
                self.calls.remove_oldest(oldest)

    def settle_ended(self) -> None:
        """Lets go of the calls that have ended, and so of their tensors."""
        while (oldest := self._oldest(self.calls.added)) is not None and oldest.has_ended():
            self.settle(self._first_number())

    def have_ended(self) -> bool:
        with self._lock:
            return not self.calls or self.calls[-1].has_ended()

    def await_writes(self, tensor: Tensor) -> None:
        """Waits for the calls that write the memory of `tensor`, which is about to be copied."""
        self._await_queued(tensor)
        if self.calls:
            with self._lock:
                last = self._writers.last(span(tensor))
            self.settle(last)

    def await_copies_back(self, tensors: Iterable[Tensor]) -> None:
        """Waits for the copies back into the memory of `tensors`, which the library is about to use."""
        with self._lock:
            if self._last_to_copy_back < self._first_number():
                return
            last = max((self._copy_back_writers.last(span(tensor)) for tensor in tensors), default=-1)
        self.settle(last)

    def _first_number(self) -> int:
        return self.calls.added - len(self.calls)

    def _oldest(self, last: int) -> Started | None:
        with self._lock:
            return self.calls[0] if self._first_number() <= last and self.calls else None
