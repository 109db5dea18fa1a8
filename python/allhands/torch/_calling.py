"""The steps that all collectives share: blocking or starting, keeping order, and making the `Work`."""

import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor

from allhands._native import Calls, Group, Memory
from allhands.torch import _sparse
from allhands.torch._completer import Call
from allhands.torch._errors import Error
from allhands.torch._member import Member
from allhands.torch._reductions import reduce_locally
from allhands.torch._tensors import (
    Copies,
    Factor,
    Tensors,
    await_devices,
    copy_back,
    dense_copy,
    memory,
    overlap,
    readable,
    runs,
    writable,
)
from allhands.torch._work import FINISHED, Label, Work

NO_TIME = timedelta(0)


class Calling(Member):
    def _begin(self, name: str, inputs: Tensors, outputs: Tensors, opts: Any) -> tuple[Calls[Any, Any], Label | None]:
        """The calls that `opts` asks for, blocking or not. There is no label if the call will need no `Work`."""
        self._call_count += 1
        is_started, pending = opts.asyncOp, self._pending
        if pending.calls and is_started:
            pending.settle_ended()
            pending.await_copies_back(itertools.chain(inputs, outputs))
        elif pending.calls:
            # The library would finish them first anyway.
            pending.settle()
        record = self._record(name, inputs)
        group = self.group if opts.timeout <= NO_TIME else self._group_for(opts)
        if is_started:
            return self._start if group is self.group else group.start, Label(group, name, self._call_count, record)
        return group, None if record is None else Label(group, name, self._call_count, record)

    def _end(self, label: Label | None, started: Sequence[Call | None], outputs: Tensors, copies: Copies) -> Work:
        """`started` has what the library's calls returned, which is None for a blocking one."""
        if label is None or (started and started[0] is None):
            if copies:
                copy_back(copies)
            if label is not None:
                Work(label, [], outputs, []).wait()
            return FINISHED
        calls = [call for call in started if call is not None]
        return self._hand_out(Work(label, calls, outputs, copies, pending=self._pending, is_ordered=self._is_ordered))

    def _move(
        self,
        name: str,
        inputs: Tensors,
        outputs: Tensors,
        opts: Any,
        method: Callable[..., Call | None],
        *arguments: object,
        factor: Factor = None,
        blocks: tuple[int, int] | None = None,
    ) -> Work:
        """Makes a call from `inputs` to `outputs`. With `blocks` they form pairs, cut as `memory` says."""
        calls, label = self._begin(name, inputs, outputs, opts)
        copies: Copies = []
        await_writes = self._pending.await_writes
        sources, targets = readable(inputs, factor, await_writes), writable(outputs, copies)
        source_blocks, target_blocks = blocks or (1, 1)

        def make(sources: Tensors, targets: Tensors) -> Call | None:
            source, target = _memory_or_none(sources, source_blocks), _memory_or_none(targets, target_blocks)
            try:
                return method(calls, source, target, *arguments)
            except Error as error:
                # The library works in place where an input is its own block of the output, and refuses other overlaps.
                if error.kind != "invalid_argument" or not overlap([*sources, *targets]):
                    raise
            apart = [dense_copy(tensor, None, await_writes) for tensor in sources]
            return method(calls, memory(apart, source_blocks), target, *arguments)

        started = [make(sources[run], targets[run]) for run in (runs(sources) if blocks else [slice(None)])]
        return self._end(label, started, outputs, copies)

    def _run_sparse(self, name: str, tensors: Tensors, opts: Any, run: Callable[..., None], *arguments: Any) -> Work:
        """Only `all_reduce` may have several tensors, and its first argument is the op."""
        self._call_count += 1
        self._pending.settle()
        label = Label(self._group_for(opts), name, self._call_count, self._record(name, tensors))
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
        return self.group if timeout <= NO_TIME else self.group.with_timeout(timeout.total_seconds())


def _memory_or_none(tensors: Tensors, blocks: int) -> Memory | None:
    return memory(tensors, blocks) if tensors else None
