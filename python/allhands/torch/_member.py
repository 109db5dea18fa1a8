"""One rank's place in a group of torch's: all that is not a call."""

import contextlib
import dataclasses
import json
import os
import time
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from allhands import _exit
from allhands._native import Group
from allhands._options import Options
from allhands.torch._completer import Call
from allhands.torch._errors import Error, refusal
from allhands.torch._own_messages import OwnMessages
from allhands.torch._pending import Pending
from allhands.torch._receiving import Receives
from allhands.torch._streams import Streams
from allhands.torch._work import Work, as_timedelta, clear_tracebacks

_FAILING_PATIENCE_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class Origin:
    """How a group was asked for."""

    store: dist.Store
    options: Options
    gloo_variables: tuple[str, ...] | None = None
    """If it takes the place of a Gloo group, the values of Gloo's variables."""
    process: int = dataclasses.field(default_factory=os.getpid)

    @property
    def backend_name(self) -> str:
        return "allhands" if self.gloo_variables is None else "gloo"


class Member:
    """Names and arguments are those of torch's `Backend`."""

    # Some versions recurse without end on any of these that a subclass leaves out.
    supports_abort_hooks = False
    supports_coalescing = False
    supports_reconfigure = False
    supports_shrinking = False
    supports_splitting = False
    supports_time_estimate = _supports_time_estimate = False
    supports_window = False

    def __init__(self, group: Group, origin: Origin) -> None:
        # The last group may have been destroyed while its error was being handled.
        clear_tracebacks()
        self.origin = origin
        self.is_open = True
        self._rank, self._size = group.rank, group.size
        self._is_ordered = bool(origin.options.ordered_callbacks)
        self._call_count = 0
        self._streams = Streams(group)
        self._pending = Pending(self._streams.sides.await_writes)
        self._sends: deque[Call] = deque()
        self._receives = Receives(group)
        self._own_messages = OwnMessages(group.rank)
        name = origin.backend_name
        gloo: Any = getattr(c10d, "ProcessGroupGloo", None)
        self._options: Any = gloo._Options() if name == "gloo" else c10d.Backend.Options(name)
        self._use(group)

    @property
    def options(self) -> Any:
        return self._options

    def getBackendName(self) -> str:
        return self.origin.backend_name

    def set_timeout(self, timeout: timedelta) -> None:
        self._use(self.group.with_timeout(timeout.total_seconds()))

    _set_default_timeout = set_timeout

    def get_error(self) -> Any:
        errors = (json.loads(group.flight_record())["error"] for group in self._streams.groups())
        error = next(filter(None, errors), None)
        kinds = c10d.ErrorType
        return kinds.SUCCESS if error is None else kinds.TIMEOUT if error["kind"] == "Timeout" else kinds.COMM_ERROR

    def abort(self) -> None:
        """The group stays open until this is dropped, so that `new_group` can share its endpoint on all ranks."""
        self._streams.abort("its program called abort")
        self._own_messages.fail_all(Error(f"rank {self._rank} aborted the group", "aborted", [self._rank]))

    def shutdown(self) -> None:
        self.is_open = False
        clear_tracebacks()
        self._own_messages.fail_all(Error(f"rank {self._rank} has closed this group", "closed"))
        # In a `finally`, waiting for peers that may never come would hold back the exception.
        if _exit.is_failing() and not self._do_calls_end_within(_FAILING_PATIENCE_SECONDS):
            self._streams.abort("it raised an exception with calls unfinished")
            # Closing could only report the abort.
            for group in self._streams.groups():
                with contextlib.suppress(Error):
                    group.close()
        # An exception would leave torch's list of groups half cleared, and the program unable to initialise again.
        with warning_of_errors():
            self._streams.close_graphs(finishes_replays=not _exit.is_failing())
        with warning_of_errors():
            self.group.close()
        # This comes last, since a close finishes the messages that are under way.
        with warning_of_errors():
            self._receives.put_arrived()

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Torch calls this on the ranks outside a new group, which have nothing to do."""

    def eager_connect_single_device(self, device: torch.device) -> None:
        """A group is connected once it exists."""

    def _get_sequence_number_for_group(self) -> int:
        """Torch labels calls with this in its profiler and its debugging wrapper."""
        return self._call_count

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero, so there is nothing to agree on."""

    def _enable_collectives_timing(self) -> None:
        """As on Gloo, this is accepted and times nothing. `Options.timing` does."""

    def _wait_for_pending_works(self) -> None:
        self._pending.settle()
        self._receives.put_arrived()
        self._streams.synchronize()

    def _split_off(self, store: dist.Store, ranks: Sequence[int], name: str, timeout: timedelta) -> Self:
        """The group of these ranks of this one, among which this rank is."""
        group = subgroup(self.group, [self._peer(rank) for rank in ranks], name, timeout.total_seconds())
        child = type(self)(group, dataclasses.replace(self.origin, store=store))
        global_ranks = self._options.global_ranks_in_group or range(self._size)
        child._options.global_ranks_in_group = [global_ranks[rank] for rank in ranks]
        child._options.group_name = name
        return child

    def _use(self, group: Group) -> None:
        self.group, self._start = group, group.start
        self._options._timeout = as_timedelta(group.timeout)

    def _do_calls_end_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        sends, pending, streams = self._sends, self._pending, self._streams
        while not (all(send.is_done() for send in list(sends)) and pending.have_ended()) or streams.is_busy():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    def _record(self, name: str, inputs: Sequence[Tensor]) -> Any:
        """Starts the profiler's record of a call, if the profiler is on."""
        if not torch.autograd._profiler_enabled():
            return None
        return torch.autograd._record_function_with_args_enter(f"{self.origin.backend_name}:{name}", *inputs)

    def _hand_out(self, work: Work) -> Work:
        """Every `Work` passes through here on its way to the caller."""
        return work

    def _peer(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise refusal(f"rank {rank} is outside a group of {self._size} ranks")
        return rank


@contextlib.contextmanager
def warning_of_errors() -> Iterator[None]:
    """Torch's own are among them, since a device that is waited for may have failed."""
    try:
        yield
    except RuntimeError as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=1)


def subgroup(parent: Group, ranks: Sequence[int], name: str | None, seconds: float) -> Group:
    """A subgroup with a timeout of `seconds`. A short one is meant for calls, and does not hurry the forming."""
    return parent.with_timeout(max(seconds, parent.timeout)).subgroup(ranks, name).with_timeout(seconds)


def member_of(process_group: Any, devices: Sequence[torch.device] | None = None) -> Member | None:
    """Our backend in `process_group`, if it has one for any of `devices`, or for any at all."""
    if isinstance(process_group, Member):
        return process_group
    # A rank outside a group has a number in its place.
    for device in getattr(process_group, "_device_types", ()):
        if devices is None or any(device.type == wanted.type for wanted in devices):
            backend = process_group._get_backend(device)
            # With TORCH_DISTRIBUTED_DEBUG=DETAIL, torch wraps every backend.
            if isinstance(backend := getattr(backend, "wrapped_pg", backend), Member):
                return backend
    return None


def group_of(process_group: dist.ProcessGroup | None = None) -> Group:
    """The group behind `process_group` or the default one, for its `stats`, `delays` and `flight_record`.

    It stays torch's to close.
    """
    return _our_member(process_group).group


def check(process_group: dist.ProcessGroup | None = None) -> None:
    """Waits for the devices on which calls were queued or captured, and raises the error of a group that has failed.

    That is done for `process_group`, or for the default group and all others that have made such calls. A call that
    fails on a stream leaves its output unspecified, so this comes before such outputs are saved or served.
    """
    members = [_our_member(process_group)] if process_group or member_of(dist.group.WORLD) else []
    if process_group is None:
        ours = filter(None, map(member_of, list(dist.distributed_c10d._world.pg_map)))
        members += [member for member in ours if member._streams.devices]
    for member in members:
        member._receives.put_arrived()
        member._streams.synchronize()
        for group in member._streams.groups():
            group.check()


def _our_member(process_group: dist.ProcessGroup | None) -> Member:
    member = member_of(process_group or dist.distributed_c10d._get_default_group())
    if member is None:
        raise ValueError("this rank is not in the process group, or the group does not use allhands")
    return member
