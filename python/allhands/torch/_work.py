"""A call in progress, as torch sees it."""

import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from allhands import _native
from allhands.torch._completer import completer
from allhands.torch._errors import Error, refusal
from allhands.torch._tensors import Copies, copy_back

Call = _native.Work[Any]

# Before this, `set_exception` stored the exception as the future's value, which crashes DDP.
_CAN_FAIL_FUTURES = hasattr(torch._C.Future, "_set_exception")


class Work(dist.Work):
    """The library's `calls` and what follows them: copying to outputs that are not dense, and telling the profiler.

    The calls end in order. Whichever thread first sees that they have does the rest.
    """

    def __init__(
        self,
        group: _native.Group,
        calls: Sequence[Call],
        outputs: Sequence[Tensor],
        copies: Copies,
        record: Any,
        *,
        is_ordered: bool,
        expected_count: int | None = None,
    ) -> None:
        super().__init__()
        self._group = group
        self._calls = calls
        self._outputs = list(outputs)
        self._copies = copies
        self._is_ordered = is_ordered
        self._expected_count = expected_count
        self._source: int | None = None
        self._error: Exception | None = None
        self._lock = threading.Lock()
        self._is_settled = False
        self._is_watched = False
        self._earlier: Sequence[Work] = ()
        self._future: Future[list[Tensor]] | None = None
        self._gate: Future[Any] | None = None
        self._ended: Future[None] | None = None
        self._recorded: Future[None] | None = None
        if record is not None:
            # This carries the profiler's state, which belongs to this thread, to the one that ends the record.
            self._ended = Future()
            self._recorded = torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, self._ended)
        if copies or record is not None:
            self._watch()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Raises the call's error, if any. If `timeout` runs out first, the call goes on."""
        if self._calls and not self._is_settled:
            seconds = timeout.total_seconds() if timeout else 0
            if not self._calls[-1].wait_for(seconds if seconds > 0 else float("inf")):
                raise Error(f"the call has not ended within the timeout of {seconds:g} s given to wait", "timeout")
        self._settle()
        if self._recorded is not None:
            self._recorded.wait()
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        if not self._is_settled and (not self._calls or self._calls[-1].is_done()):
            self._settle()
        return self._is_settled

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._error if self.is_completed() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        self.wait()
        if self._source is None:
            raise refusal("only a receive has a source rank")
        return self._source

    _source_rank = source_rank

    def get_future(self) -> Future[list[Tensor]]:
        if self._is_ordered and self._calls:
            self.finish()
        with self._lock:
            if self._future is not None:
                return self._future
            # Given devices, a future orders the streams of its callbacks and of those who wait for it.
            gate: Future[Any] = Future(devices=list({output.device for output in self._outputs if output.is_cuda}))
            future = self._future = gate if _CAN_FAIL_FUTURES else gate.then(_value)
            self._gate = gate
        if self.is_completed():
            self._open_gate()
        else:
            self._watch()
        return future

    def finish(self) -> None:
        """Waits until the outputs are written. An error is kept for `wait`."""
        if self._calls and not self._is_settled:
            self._calls[-1].wait_for(float("inf"))
        self._settle()

    def follow(self, earlier: Sequence["Work"]) -> None:
        """Makes this end only once the outputs of `earlier` calls are written too."""
        with self._lock:
            self._earlier = earlier
            # The completer may have been quicker.
            if self._is_settled:
                for work in earlier:
                    work.finish()

    def will_copy_to(self, tensors: Sequence[Tensor]) -> bool:
        """Whether a result has yet to be copied into memory that one of `tensors` may share."""
        strided = [tensor for tensor in tensors if tensor.layout is torch.strided]
        is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
        return any(is_alias(output, tensor) for output, _ in self._copies for tensor in strided)

    def _watch(self) -> None:
        with self._lock:
            was_watched, self._is_watched = self._is_watched, True
        if not was_watched:
            completer.watch(self._group, self._calls[-1] if self._calls else None, self._finish)

    def _finish(self) -> None:
        """Runs on one of the completer's threads, from which the profiler knows the call to be asynchronous."""
        self._settle()
        if self._ended is not None:
            self._ended.set_result(None)
        # An ordered future is completed by the thread that asks for it.
        if not self._is_ordered:
            self._open_gate()

    def _settle(self) -> None:
        """Only for calls that have ended."""
        with self._lock:
            if self._is_settled:
                return
            try:
                for work in self._earlier:
                    work.finish()
                for call in self._calls:
                    if (received := call.wait()) is not None:
                        self._check(received)
                if self._copies:
                    copy_back(self._copies)
                    # Whoever waits may be on another stream.
                    for device in {tensor.device for tensor, _ in self._copies if tensor.is_cuda}:
                        torch.cuda.current_stream(device).synchronize()
            except Exception as error:
                self._error = error
            self._copies = []
            self._is_settled = True

    def _check(self, received: _native.Received) -> None:
        self._source = received.source
        if received.count != self._expected_count:
            sender, rank = received.source, self._group.rank
            text = (
                f"recv: rank {sender} sent {received.count} elements, but rank {rank} expected {self._expected_count}"
            )
            raise Error(text, "mismatch", sorted((sender, rank)))

    def _open_gate(self) -> None:
        with self._lock:
            gate, self._gate = self._gate, None
        if gate is None:
            return
        if self._error is None:
            gate.set_result(self._outputs)
        else:
            gate.set_exception(self._error)


def _value(gate: Future[list[Tensor]]) -> list[Tensor]:
    return gate.value()
