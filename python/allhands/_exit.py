"""Has the groups that are still open closed when the process ends, so that peers do not take this rank for dead."""

import atexit
import sys
import traceback
from collections.abc import Callable

from allhands import _native

last_steps: list[Callable[[], None]] = []
"""What to do after the program's last call, while the interpreter still works."""


def cover_forked_child() -> None:
    """Has groups closed also in a child that multiprocessing has forked, whose `os._exit` runs no exit handler."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() and multiprocessing.get_start_method(True) != "spawn":
        multiprocessing.util.Finalize(None, _leave_forked_child, exitpriority=0)


def is_failing() -> bool:
    """Whether this thread is handling an exception, other than an exit with status 0."""
    error = sys.exception()
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def _leave_forked_child() -> None:
    # Later versions of Python have by now turned the exception into an exit status, the `code` of `Popen._launch`.
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    statuses = (frame.f_locals.get("code") for frame in callers if frame.f_code.co_name == "_launch")
    _native.close_all(has_failed=is_failing() or any(statuses))
    _take_last_steps()


def _take_last_steps() -> None:
    for step in last_steps:
        step()


class _AfterAllHandlers:
    """An `atexit` handler that acts after all others, even those that were registered earlier and so run later.

    Python drops the handlers once it has run them all, and before it tears anything down.
    """

    _is_exiting = False

    def __call__(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if not self._is_exiting:
            return
        uncaught = getattr(sys, "last_value", None)
        # After Ctrl-C, Python ends by sending itself the signal again.
        if isinstance(uncaught, KeyboardInterrupt):
            _native.close_all(has_failed=True)
        try:
            _take_last_steps()
        finally:
            _native.close_all_at_exit(has_crashed=uncaught is not None)


atexit.register(_AfterAllHandlers())
