"""The steps that all collectives share: blocking or starting, keeping order, and making the `Work`."""

import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor

from allhands._native import Calls, Group, Memory
from allhands.torch import _sparse
from allhands.torch._completer import Call
from allhands.torch._current_stream import run_on
from allhands.torch._errors import Error
from allhands.torch._member import Member
from allhands.torch._queued import QueuedWork
from allhands.torch._reductions import reduce_locally
from allhands.torch._tensors import (
    Copies,
    Factor,
    Tensors,
    await_devices,
    checked_parts,
    copy_back,
    cuda_device,
    dense_copy,
    memory,
    overlap,
    readable,
    writable,
)
from allhands.torch._work import FINISHED, Label, Work

Step = Callable[[Calls[Any, Any]], Any]
"""Makes one of the library's calls, on a group's blocking calls or on its starting ones.

It takes its tensors' `memory` only then, since that names the stream."""

_NO_TIME = timedelta(0)


class Calling(Member):
    def _begin(self, name: str, inputs: Tensors, outputs: Tensors, opts: Any) -> Label:
        """Waits for the earlier calls that this one must not overtake."""
        self._call_count += 1
        self.group._finish_interrupted()
        self._streams.check_replays()
        self._receives.put_arrived()
        pending = self._pending
        if pending.calls and opts.asyncOp:
            pending.settle_ended()
            pending.await_copies_back(itertools.chain(inputs, outputs))
        elif pending.calls:
            # The library would finish them first anyway.
            pending.settle()
        record, device = self._record(name, inputs), cuda_device(inputs, outputs)
        return Label(self._group_for(opts), name, self._call_count, record, device)

    def _make(self, label: Label, opts: Any, outputs: Tensors, copies: Copies, *steps: Step) -> Work:
        """Makes the library's calls, blocking or not as `opts` asks, and then the `copies` back."""
        is_started = opts.asyncOp
        if label.device is not None and (self._streams.is_ordered or torch.cuda.is_current_stream_capturing()):
            return self._queue(label, label.device, is_started, outputs, copies, steps)
        # A signal handler's calls must not come between the parts of a blocking call. So one with parts is started too.
        if not (is_started or copies) and len(steps) == 1:
            steps[0](label.group)
            if label.record is not None:
                Work(label, [], outputs, []).wait()
            return FINISHED
        start = self._start if label.group is self.group else label.group.start
        return self._follow(label, is_started, outputs, copies, [step(start) for step in steps])

    def _queue(
        self, label: Label, device: int, is_started: bool, outputs: Tensors, copies: Copies, steps: Sequence[Step]
    ) -> Work:
        """As `_make`, in the order of a stream. If the library has to stage a call, it is waited for as any other."""
        streams, is_capturing = self._streams, torch.cuda.is_current_stream_capturing()
        start = self._start_on_stream(label.group, device, is_capturing)
        # The library keeps its calls in order on any streams, but knows nothing of the copies.
        side = streams.sides.fork(device) if is_started and not (copies or is_capturing) else None
        if side is None:
            calls = [step(start) for step in steps]
        else:
            calls = run_on(side, device, lambda: [step(start) for step in steps])
        if not all(call._is_queued for call in calls):
            return self._follow(label, is_started, outputs, copies, calls)
        if copies:
            copy_back(copies)
        if label.record is not None:
            Work(label, [], outputs, []).wait()
            label = label._replace(record=None)
        if not is_started:
            for call in calls:
                call._drop_buffers()
            return FINISHED
        side_call = None if side is None else streams.sides.add(device, calls[-1], outputs)
        return self._hand_out(QueuedWork(label, calls, outputs, device, side_call))

    def _all_reduce_on_device(self, tensor: Tensor, op: str, is_started: bool) -> Work | None:
        """What `_begin` and `_make` come to for a plain allreduce of a CUDA tensor, which has been counted.

        It leaves an asynchronous one to them, unless that goes on the side stream."""
        group, streams, is_capturing = self.group, self._streams, torch.cuda.is_current_stream_capturing()
        if is_started and (is_capturing or not streams.is_ordered):
            return None
        group._finish_interrupted()
        streams.check_replays()
        if not (is_capturing or streams.is_ordered):
            group.all_reduce(memory([tensor]), op)
            return FINISHED
        device, tensors = tensor.get_device(), [tensor]
        side = streams.sides.fork(device) if is_started else None
        call = self._start_on_stream(group, device, is_capturing).all_reduce(memory(tensors, stream=side), op)
        if call._is_queued and side is None:
            call._drop_buffers()
            return FINISHED
        label = Label(group, "all_reduce", self._call_count, None, device)
        if side is None or not call._is_queued:
            return self._follow(label, is_started, tensors, [], [call])
        return self._hand_out(QueuedWork(label, [call], tensors, device, streams.sides.add(device, call, tensors)))

    def _start_on_stream(self, group: Group, device: int, is_capturing: bool) -> Calls[Any, Any]:
        """The calls that put themselves on a stream of `device`, with the timeout of `group`."""
        if is_capturing:
            group = self._streams.for_graphs(group.timeout)
        self._streams.note_use(device)
        return self._start if group is self.group else group.start

    def _follow(self, label: Label, is_started: bool, outputs: Tensors, copies: Copies, calls: Sequence[Call]) -> Work:
        """The `Work` of the library's started `calls`, which is waited for unless the program started it too."""
        pending, is_ordered = self._pending, self._is_ordered
        work = Work(label, calls, outputs, copies, pending=pending, is_ordered=is_ordered, will_wait=not is_started)
        if is_started:
            return self._hand_out(work)
        work.wait()
        return FINISHED

    def _move(
        self,
        name: str,
        inputs: Tensors,
        outputs: Tensors,
        opts: Any,
        method: Callable[..., Call | None],
        *arguments: Any,
        factor: Factor = None,
        blocks: tuple[int, int] | None = None,
    ) -> Work:
        """Makes a call from `inputs` to `outputs`, by the library's `method` with its further `arguments`.

        With `blocks` the call is a coalesced one, whose only argument is its op, if it has one. Inputs and outputs then
        form pairs, and are cut into these numbers of blocks as `memory` describes.
        """
        label = self._begin(name, inputs, outputs, opts)
        copies: Copies = []
        await_writes = self._pending.await_writes
        sources, targets = readable(inputs, factor, await_writes), writable(outputs, copies)
        source_blocks, target_blocks = blocks or (1, 1)

        def step(sources: Tensors, targets: Tensors, calls: Calls[Any, Any]) -> Any:
            source, target = _memory_or_none(sources, source_blocks), _memory_or_none(targets, target_blocks)
            try:
                return method(calls, source, target, *arguments)
            except Error as error:
                # The library works in place where an input is its own block of the output, and refuses other overlaps.
                if error.kind != "invalid_argument" or not overlap([*sources, *targets]):
                    raise
            apart = [dense_copy(tensor, None, await_writes) for tensor in sources]
            return method(calls, memory(apart, source_blocks), target, *arguments)

        parts = checked_parts(name, sources, targets, *arguments) if blocks else [slice(None)]
        steps = [partial(step, sources[part], targets[part]) for part in parts]
        return self._make(label, opts, outputs, copies, *steps)

    def _run_sparse(self, name: str, tensors: Tensors, opts: Any, run: Callable[..., None], *arguments: Any) -> Work:
        """Makes a call on sparse tensors, which always blocks.

        Only `all_reduce` may have several tensors, and its first argument is the op.
        """
        label = self._begin(name, tensors, tensors, opts)
        self._pending.settle()
        result: Tensor = tensors[0] if len(tensors) == 1 else reduce_locally(tensors, arguments[0])
        run(label.group, result, *arguments)
        for tensor in tensors:
            if tensor is not result:
                _sparse.replace(tensor, result)
        await_devices(tensors)
        work = Work(label, [], tensors, [])
        work.settle_alone()
        return self._hand_out(work)

    def _group_for(self, opts: Any) -> Group:
        timeout = opts.timeout
        return self.group if timeout <= _NO_TIME else self.group.with_timeout(timeout.total_seconds())


def _memory_or_none(tensors: Tensors, blocks: int) -> Memory | None:
    return memory(tensors, blocks) if tensors else None
