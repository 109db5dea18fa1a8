"""The threads that finish calls for which nobody waits, and so run the callbacks of their futures.

A callback may block on a further collective, as PowerSGD's do. So a thread that is about to run one first makes sure
that another is listening.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from allhands import _exit, _native

_STOP = 0
_CTRL_C_GRACE_SECONDS = 0.1
_CTRL_C_QUEUED_GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.1
_EXIT_CALL_PATIENCE_SECONDS = 1.0
_EXIT_CALLBACK_PATIENCE_SECONDS = 5.0


class Call(Protocol):
    """The library's `Work`, or something like it."""

    def wait(self) -> Any: ...
    def wait_for(self, seconds: float) -> bool: ...
    def is_done(self) -> bool: ...
    def _notify(self, completions: _native.Completions, token: int) -> None: ...


class Polled(Protocol):
    def is_completed(self) -> bool: ...


class Queueing(Protocol):
    """Has calls on CUDA streams."""

    def call_awaiting_peers(self) -> object: ...
    def abort(self, reason: str) -> None: ...


class Completer:
    def __init__(self) -> None:
        self._completions = _native.Completions()
        self._tokens = itertools.count(_STOP + 1)
        self._watched: dict[int, tuple[_native.Group, Callable[[], None]]] = {}
        self._queueing: weakref.WeakSet[Queueing] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._threads: list[threading.Thread] = []
        self._listening = 0
        self._polled: dict[Polled, None] = {}
        self._poller: threading.Thread | None = None
        self._is_stopping = threading.Event()

    def watch(self, group: _native.Group, call: Call | None, finish: Callable[[], None]) -> None:
        """Has one of the threads run `finish` once `call` has ended. When they have stopped, this one does."""
        if self._is_stopping.is_set():
            return finish()
        token = next(self._tokens)
        self._watched[token] = group, finish
        self.listen()
        if call is None:
            self._completions.put(token)
        else:
            call._notify(self._completions, token)

    def abort_on_ctrl_c(self, queueing: Queueing) -> None:
        """A thread that waits for a device cannot be interrupted while the device waits for a call."""
        with self._lock:
            self._queueing.add(queueing)

    def listen(self) -> None:
        """Makes sure that a thread hears of ended calls and of Ctrl-C, whose handler the program may have replaced."""
        if self._is_stopping.is_set():
            return
        if not self._threads:
            self._ensure_listener()
        if _is_ctrl_c_an_exception():
            _native.watch_ctrl_c()

    def start_polling(self, work: Polled) -> None:
        """Has `work` asked now and then whether it is completed. That is cheaper than `watch` if the program waits."""
        with self._lock:
            self._polled[work] = None
            # A thread that is made while the interpreter shuts down never runs, and starting it waits for that.
            if self._poller is None and not self._is_stopping.is_set():
                self._poller = _start_thread(self._poll, "allhands-results")

    def stop_polling(self, work: Polled) -> None:
        self._polled.pop(work, None)

    def stop(self) -> None:
        """Ends the threads. One that is inside torch when the interpreter is torn down would abort the process."""
        deadline = time.monotonic() + _EXIT_CALL_PATIENCE_SECONDS
        while self._watched and time.monotonic() < deadline:
            time.sleep(0.01)
        self._is_stopping.set()
        deadline = time.monotonic() + _EXIT_CALLBACK_PATIENCE_SECONDS
        if (poller := self._poller) is not None:
            poller.join(_EXIT_CALLBACK_PATIENCE_SECONDS)
        # The list may grow meanwhile.
        for thread in self._threads:
            while thread.is_alive() and time.monotonic() < deadline:
                self._completions.put(_STOP)
                thread.join(0.01)

    def _poll(self) -> None:
        while not self._is_stopping.wait(_POLL_SECONDS):
            with self._lock:
                if not self._polled:
                    self._poller = None
                    return
            self._ask_all()

    def _ask_all(self) -> None:
        for work in self._polled.copy():
            work.is_completed()

    def _ensure_listener(self) -> None:
        with self._lock:
            if self._listening == 0:
                self._threads.append(_start_thread(self._serve, "allhands-futures"))
                self._listening = 1

    def _serve(self) -> None:
        while (token := self._completions.next()) != _STOP:
            with self._lock:
                self._listening -= 1
            # At the limit of threads, the others' calls have to wait for this one's callbacks.
            with contextlib.suppress(RuntimeError):
                self._ensure_listener()
            if token is None:
                self._interrupt()
                self._interrupt_queued()
            else:
                self._watched.pop(token)[1]()
            with self._lock:
                self._listening += 1

    def _interrupt(self) -> None:
        """Fails the calls that Ctrl-C found unfinished, since it cannot interrupt a future's `wait` by itself."""
        tokens = list(self._watched)
        time.sleep(_CTRL_C_GRACE_SECONDS)
        for token in tokens:
            if (entry := self._watched.get(token)) and _is_ctrl_c_an_exception():
                entry[0].abort("it was interrupted")

    def _interrupt_queued(self) -> None:
        """Aborts only where a call stays stuck, since the work behind it would go on with spoilt outputs."""
        with self._lock:
            all_queueing = list(self._queueing)
        stuck = [(each, call) for each in all_queueing if (call := each.call_awaiting_peers()) is not None]
        time.sleep(_CTRL_C_QUEUED_GRACE_SECONDS if stuck else 0)
        for queueing, call in stuck:
            if queueing.call_awaiting_peers() == call and _is_ctrl_c_an_exception():
                queueing.abort("it was interrupted")


def _start_thread(target: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread


def _is_ctrl_c_an_exception() -> bool:
    # Every queued call asks this, and `signal.getsignal` takes a hundred times as long to look for an enum's member.
    return _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler


completer = Completer()
os.register_at_fork(after_in_child=lambda: Completer.__init__(completer))
_exit.last_steps.append(completer.stop)
