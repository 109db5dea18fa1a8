"""Finds the last of a group's unfinished calls that writes some memory."""

import bisect
import operator
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from allhands.torch._tensors import Span

_Call = TypeVar("_Call")


class NumberedCalls(deque[_Call]):
    """Calls that are added on the right, numbered from 0, and removed on the left.

    A signal handler may make calls of its own whenever a function is entered or has returned. So no method here has
    such a point between looking at the calls and changing them.
    """

    added = 0

    def add(self, call: _Call) -> int:
        """Returns its number."""
        number, self.added = self.added, self.added + 1
        self.append(call)
        return number

    def get(self, number: int) -> _Call | None:
        """The call of that `number`, unless it has been removed."""
        try:
            return self[number - self.added]
        except IndexError:
            return None

    def remove_oldest(self, call: _Call) -> None:
        """Removes `call`, which was the oldest, unless that has been done."""
        if self and self[0] is call:
            self.popleft()


class WriterIndex(Generic[_Call]):
    """An index of `calls`.

    It is brought up to date only when it is asked, so programs whose tensors are all dense never pay for it.
    """

    def __init__(self, calls: NumberedCalls[_Call], written: Callable[[_Call], list[Span]]) -> None:
        self._calls, self._written = calls, written
        self._index: tuple[LastWriters, range] | None = None
        """The writers among the calls of these numbers."""

    def last(self, memory: Span) -> int:
        """The number of the last call that writes any of `memory`, or else a number below the oldest call's."""
        # A signal handler that comes back in makes an index of its own.
        index, self._index = self._index, None
        count, held = self._calls.added, len(self._calls)
        first = count - held
        # Starting afresh once most entries are of removed calls keeps the index as small as the calls.
        if index is None or first - index[1].start > held:
            index = LastWriters(), range(first, first)
        writers, indexed = index
        for number in range(max(first, indexed.stop), count):
            if (call := self._calls.get(number)) is not None:
                writers.add(self._written(call), number)
        last = writers.last(memory)
        self._index = writers, range(indexed.start, count)
        return last


class LastWriters:
    """For each address, the number of the last call that writes there."""

    def __init__(self) -> None:
        self._runs: list[tuple[int, int, int]] = []
        """Starts, ends and numbers, sorted and not overlapping."""

    def add(self, spans: Iterable[Span], number: int) -> None:
        for start, end in spans:
            if start == end:
                continue
            covered = self._overlapping(start, end)
            old = self._runs[covered]
            before = [(old[0][0], start, old[0][2])] if old and old[0][0] < start else []
            after = [(end, *old[-1][1:])] if old and old[-1][1] > end else []
            self._runs[covered] = [*before, (start, end, number), *after]

    def last(self, memory: Span) -> int:
        """It is -1 if no call writes any of `memory`."""
        runs = self._runs[self._overlapping(*memory)] if memory[0] < memory[1] else []
        return max((number for _, _, number in runs), default=-1)

    def _overlapping(self, start: int, end: int) -> slice:
        first = bisect.bisect_right(self._runs, start, key=operator.itemgetter(1))
        return slice(first, bisect.bisect_left(self._runs, end, first, key=operator.itemgetter(0)))
