"""Messages from a rank to itself, which a batch has when a ring or an exchange includes the caller.

The library has links only between different ranks, so these are copies.
"""

import contextlib
import dataclasses
import threading
from collections import deque
from typing import TypeVar

from torch import Tensor

from allhands import _native
from allhands.torch._errors import Error
from allhands.torch._tensors import await_devices, copy_back

_Entry = TypeVar("_Entry")


@dataclasses.dataclass
class OwnReceive:
    """A receive from the rank itself. It has the methods of the library's `Work`, and is its own `Received`."""

    target: Tensor
    source: int
    timeout: float
    count: int = 0
    _error: Error | None = None
    _ended: threading.Event = dataclasses.field(default_factory=threading.Event)
    _notices: deque[tuple[_native.Completions, int]] = dataclasses.field(default_factory=deque)

    def wait(self) -> "OwnReceive":
        self.wait_for(float("inf"))
        if self._error is not None:
            raise self._error
        return self

    def wait_for(self, seconds: float) -> bool:
        is_endless = seconds == float("inf")
        if not self._ended.wait(min(self.timeout if is_endless else seconds, threading.TIMEOUT_MAX)) and is_endless:
            text = f"recv timed out after {self.timeout:g} s: rank {self.source} has not sent to itself"
            self.end(Error(text, "timeout", [self.source]))
        return self.is_done()

    def is_done(self) -> bool:
        return self._ended.is_set()

    def _notify(self, completions: _native.Completions, token: int) -> None:
        self._notices.append((completions, token))
        if self.is_done():
            self._give_notice()

    def fill(self, message: Tensor) -> None:
        self.count = message.numel()
        if message.dtype != self.target.dtype:
            text = f"recv: rank {self.source} sent itself {message.dtype}, but expected {self.target.dtype}"
            return self.end(Error(text, "mismatch", [self.source]))
        # Whoever waits compares the counts.
        if self.count == self.target.numel():
            copy_back([(self.target, message.view(self.target.shape))])
            await_devices([self.target])
        self.end(None)

    def end(self, error: Error | None) -> None:
        if not self.is_done():
            self._error = error
            self._ended.set()
            self._give_notice()

    def _give_notice(self) -> None:
        with contextlib.suppress(IndexError):
            completions, token = self._notices.pop()
            completions.put(token)


class OwnMessages:
    """Matches a rank's sends to itself with its receives from itself, in order for each tag."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._lock = threading.RLock()
        self._messages: list[tuple[int, Tensor]] = []
        self._receives: list[tuple[int, OwnReceive]] = []
        self._error: Error | None = None

    def send(self, message: Tensor, tag: int) -> None:
        """`message` is a dense copy, which is kept until it is received."""
        await_devices([message])
        with self._lock:
            self._check_open()
            self._receives = [entry for entry in self._receives if not entry[1].is_done()]
            if (receive := _take(self._receives, tag)) is None:
                self._messages.append((tag, message))
            else:
                receive.fill(message)

    def receive(self, target: Tensor, tag: int, timeout: float) -> OwnReceive:
        receive = OwnReceive(target.data, self._rank, timeout)
        with self._lock:
            self._check_open()
            if (message := _take(self._messages, tag)) is None:
                self._receives.append((tag, receive))
            else:
                receive.fill(message)
        return receive

    def fail_all(self, error: Error) -> None:
        """Ends the receives that have no message, and refuses further calls."""
        with self._lock:
            self._error = error
            for _, receive in self._receives:
                receive.end(error)
            self._messages, self._receives = [], []

    def _check_open(self) -> None:
        if self._error is not None:
            raise self._error


def _take(entries: list[tuple[int, _Entry]], tag: int) -> _Entry | None:
    """Removes the first entry with `tag`."""
    index = next((index for index, entry in enumerate(entries) if entry[0] == tag), None)
    return None if index is None else entries.pop(index)[1]
