"""The threads that finish calls for which nobody waits, and so run the callbacks of their futures.

A callback may block on a further collective, as PowerSGD's do. So a thread that is about to run one first makes sure
that another is listening.
"""

import itertools
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from allhands import _joining, _native

_STOP = 0
_CTRL_C_GRACE_SECONDS = 0.1
_EXIT_PATIENCE_SECONDS = 5.0


class Completer:
    def __init__(self) -> None:
        self._completions = _native.Completions()
        self._tokens = itertools.count(_STOP + 1)
        self._watched: dict[int, tuple[_native.Group, Callable[[], None]]] = {}
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._listening = 0

    def watch(self, group: _native.Group, call: _native.Work[Any] | None, finish: Callable[[], None]) -> None:
        """Has one of the threads run `finish` once `call` has ended."""
        token = next(self._tokens)
        self._watched[token] = group, finish
        if not self._threads:
            self._ensure_listener()
        if _is_ctrl_c_an_exception():
            _native.watch_ctrl_c()
        if call is None:
            self._completions.put(token)
        else:
            call._notify(self._completions, token)

    def stop(self) -> None:
        """Ends the threads. One that is inside torch when the interpreter is torn down would abort the process."""
        deadline = time.monotonic() + _EXIT_PATIENCE_SECONDS
        # The list may grow meanwhile.
        for thread in self._threads:
            while thread.is_alive() and time.monotonic() < deadline:
                self._completions.put(_STOP)
                thread.join(0.01)

    def _ensure_listener(self) -> None:
        with self._lock:
            if self._listening == 0:
                self._listening = 1
                thread = threading.Thread(target=self._serve, name="allhands-futures", daemon=True)
                thread.start()
                self._threads.append(thread)

    def _serve(self) -> None:
        while (token := self._completions.next()) != _STOP:
            with self._lock:
                self._listening -= 1
            self._ensure_listener()
            if token is None:
                self._interrupt()
            else:
                self._watched.pop(token)[1]()
            with self._lock:
                self._listening += 1

    def _interrupt(self) -> None:
        """Fails the calls that Ctrl-C found unfinished: the main thread may be in a future's `wait`, deaf to it."""
        tokens = list(self._watched)
        time.sleep(_CTRL_C_GRACE_SECONDS)
        for token in tokens:
            if (entry := self._watched.get(token)) and _is_ctrl_c_an_exception():
                entry[0].abort("it was interrupted")


def _is_ctrl_c_an_exception() -> bool:
    return signal.getsignal(signal.SIGINT) is signal.default_int_handler


completer = Completer()
os.register_at_fork(after_in_child=lambda: Completer.__init__(completer))
_joining.after_closing.append(completer.stop)
