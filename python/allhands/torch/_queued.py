"""A call that is in the order of a CUDA stream, as torch sees it."""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from allhands import _native
from allhands.torch import _forwarding
from allhands.torch._current_stream import current_stream, run_on
from allhands.torch._side_streams import SideCall
from allhands.torch._work import Label, Work


class QueuedWork(Work):
    """As with NCCL, waiting for it makes the current stream wait, and its future is complete from the start."""

    def __init__(
        self,
        label: Label,
        calls: Sequence[_native.Work[Any]],
        outputs: Sequence[Tensor],
        device: int,
        side_call: SideCall | None = None,
    ) -> None:
        """The `calls` have just been put on the current stream of `device`, or else the last is `side_call`."""
        super().__init__(label, calls, outputs, [])
        self._queued_calls, self._device, self._callers_stream = calls, device, current_stream(device)
        self._stream = self._callers_stream if side_call is None else side_call.stream
        self._end = side_call or self._stream.record_event()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Raises the call's error if it has failed by now. Given a `timeout`, this thread waits too."""
        self.synchronize()
        if timeout or self.has_ended():
            return super().wait(timeout)
        self._run_after_wait()
        return True

    def synchronize(self) -> None:
        current = current_stream(self._device)
        self._end.wait(current)
        # Torch gives freed memory to later work on the stream that allocated it. Until that stream has waited, the
        # library has to keep the tensors.
        if current is self._callers_stream or current == self._callers_stream:
            for call in self._queued_calls:
                call._drop_buffers()

    def is_completed(self) -> bool:
        # Copies to outputs that are not dense follow the library's calls on the stream.
        return super().is_completed() and (torch.cuda.is_current_stream_capturing() or self._end.query())

    def get_future(self) -> Future[list[Tensor]]:
        if _forwarding.identify(self):
            return Future()
        with self._lock:
            if self._future is None:
                self._future = Future(devices=[self._stream.device])
                # Its callbacks, and whoever waits for it, are ordered behind the stream that completes it.
                run_on(self._stream, self._device, partial(self._future.set_result, self.outputs))
            return self._future

    def get_future_result(self) -> Future[int]:
        # What is polled for it is kept until the call has ended, and must not keep the outputs so long.
        return Work(self._label, self._calls, [], []).get_future_result()
