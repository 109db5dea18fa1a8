"""The calls of torch.distributed in terms of the library's. Names and arguments are torch's."""

import contextlib
import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from allhands._native import Calls, Group, Memory
from allhands._registration import NAME
from allhands.torch import _sparse
from allhands.torch._errors import Error, from_monitored_barrier, refusal
from allhands.torch._tensors import Copies, Factor, copy_back, dense_copy, memory, overlap, readable, writable
from allhands.torch._work import Call, Work

Tensors = Sequence[Tensor]

_OPS = {
    int(c10d.ReduceOp.RedOpType.__members__[theirs]): ours  # type: ignore[call-overload]
    for theirs, ours in {
        "SUM": "sum",
        "AVG": "avg",
        "PRODUCT": "product",
        "MIN": "min",
        "MAX": "max",
        "BAND": "bit-and",
        "BOR": "bit-or",
        "BXOR": "bit-xor",
    }.items()
}
_NO_TIME = timedelta(0)
# It has every field that is read from the options of any call.
DEFAULTS = c10d.ReduceOptions()
_is_profiling = torch.autograd._profiler_enabled


class Collectives:
    """What both of the backend's bases offer. A call that is not asynchronous runs on its thread and returns None."""

    def __init__(self, group: Group, is_ordered: bool) -> None:
        self.is_open = True
        self._use(group)
        self._rank, self._size = group.rank, group.size
        self._is_ordered = is_ordered
        self._call_count = 0
        self._copying: weakref.WeakSet[Work] = weakref.WeakSet()

    def getBackendName(self) -> str:
        return NAME

    def allreduce(self, tensors: Tensors, opts: Any = DEFAULTS) -> Work | None:
        tensor = _only(tensors)
        if tensor.is_sparse:
            return self._run_sparse("all_reduce", tensor, opts, _sparse.all_reduce, *_reduction(opts))
        op, factor = _reduction(opts)
        calls, record = self._begin("all_reduce", tensors, opts)
        copies: Copies = []
        call = calls.all_reduce(memory(writable(tensors, copies, is_read=True, factor=factor)), op)
        return self._end([call], tensors, copies, record)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = DEFAULTS) -> Work | None:
        op, factor = _reduction(opts)
        calls, record = self._begin("all_reduce", tensors, opts)
        copies: Copies = []
        dense = writable(tensors, copies, is_read=True, factor=factor)
        started = [calls.all_reduce(memory(dense[run]), op) for run in _runs(dense)]
        return self._end(started, tensors, copies, record)

    def broadcast(self, tensors: Tensors, opts: Any = DEFAULTS) -> Work | None:
        tensor, root = _only(tensors), self._peer(opts.rootRank)
        if tensor.is_sparse:
            return self._run_sparse("broadcast", tensor, opts, _sparse.broadcast, root)
        calls, record = self._begin("broadcast", tensors, opts)
        copies: Copies = []
        dense = readable(tensors) if self._rank == root else writable(tensors, copies)
        return self._end([calls.broadcast(memory(dense), root)], tensors, copies, record)

    def reduce(self, tensors: Tensors, opts: Any = DEFAULTS) -> Work | None:
        (op, factor), root = _reduction(opts), self._peer(opts.rootRank)
        calls, record = self._begin("reduce", [_only(tensors)], opts)
        copies: Copies = []
        if self._rank == root:
            dense = writable(tensors, copies, is_read=True, factor=factor)
        else:
            dense = readable(tensors, factor)
        return self._end([calls.reduce(memory(dense), op, root)], tensors, copies, record)

    def allgather(self, output_lists: Sequence[Tensors], inputs: Tensors, opts: Any = DEFAULTS) -> Work | None:
        outputs = _only(output_lists)
        counts = _unless_equal(self._counts("all_gather", outputs))
        return self._move("all_gather", [_only(inputs)], outputs, opts, Calls.all_gather, counts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = DEFAULTS) -> Work | None:
        return self._move("all_gather", [input], [output], opts, Calls.all_gather)

    def allgather_coalesced(
        self, output_lists: Sequence[Tensors], inputs: Tensors, opts: Any = DEFAULTS
    ) -> Work | None:
        counts = [input.numel() for input in inputs]
        if [[output.numel() for output in outputs] for outputs in output_lists] != [counts] * self._size or not inputs:
            raise refusal(
                f"all_gather_coalesced: the outputs must be {self._size} lists of tensors of {counts} elements"
            )
        return self._move("all_gather", inputs, list(itertools.chain(*output_lists)), opts, Calls.all_gather)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = DEFAULTS) -> Work | None:
        self._check_blocks("all_gather", outputs, inputs)
        return self._move("all_gather", inputs, outputs, opts, Calls.all_gather, blocks=(1, self._size))

    def reduce_scatter(self, outputs: Tensors, input_lists: Sequence[Tensors], opts: Any = DEFAULTS) -> Work | None:
        inputs, (op, factor) = _only(input_lists), _reduction(opts)
        counts = _unless_equal(self._counts("reduce_scatter", inputs))
        outputs = [_only(outputs)]
        return self._move("reduce_scatter", inputs, outputs, opts, Calls.reduce_scatter, op, counts, factor=factor)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = DEFAULTS) -> Work | None:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = DEFAULTS) -> Work | None:
        self._check_blocks("reduce_scatter", inputs, outputs)
        (op, factor), blocks = _reduction(opts), (self._size, 1)
        return self._move(
            "reduce_scatter", inputs, outputs, opts, Calls.reduce_scatter, op, factor=factor, blocks=blocks
        )

    def gather(self, output_lists: Sequence[Tensors], inputs: Tensors, opts: Any = DEFAULTS) -> Work | None:
        root = self._peer(opts.rootRank)
        outputs = self._root_list("gather", output_lists, _only(inputs), root)
        return self._move("gather", inputs, outputs, opts, Calls.gather, root)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = DEFAULTS) -> Work | None:
        root = self._peer(opts.rootRank)
        return self._move("gather", [input], [output] if self._rank == root else [], opts, Calls.gather, root)

    def scatter(self, outputs: Tensors, input_lists: Sequence[Tensors], opts: Any = DEFAULTS) -> Work | None:
        root = self._peer(opts.rootRank)
        inputs = self._root_list("scatter", input_lists, _only(outputs), root)
        return self._move("scatter", inputs, outputs, opts, Calls.scatter, root)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = DEFAULTS) -> Work | None:
        # Equal counts here say nothing of the other ranks', so the call is always the uneven one.
        counts = self._counts("all_to_all", inputs), self._counts("all_to_all", outputs)
        return self._move("all_to_all", inputs, outputs, opts, Calls.all_to_all, counts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = DEFAULTS,
    ) -> Work | None:
        counts = self._split(input, input_splits), self._split(output, output_splits)
        is_even = not (len(input_splits) or len(output_splits))
        return self._move("all_to_all", [input], [output], opts, Calls.all_to_all, None if is_even else counts)

    def barrier(self, opts: Any = DEFAULTS) -> Work | None:
        calls, record = self._begin("barrier", [], opts)
        work = self._end([calls.barrier()], [], [], record)
        # Programs take a barrier to mean that the calls before it have written their outputs.
        if work is not None:
            work.follow(list(self._copying))
            return work
        for earlier in list(self._copying):
            earlier.finish()
        return None

    def send(self, tensors: Tensors, destination: int, tag: int = 0) -> Work:
        record = _record("send", tensors)
        call = self._start.send(memory(readable([_only(tensors)])), self._peer(destination), _unsigned(tag))
        return Work(self._group, [call], tensors, [], record, is_ordered=False)

    def recv(self, tensors: Tensors, source: int, tag: int = 0) -> Work:
        return self._receive("recv", _only(tensors), self._peer(source), tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._receive("recvAnySource", _only(tensors), None, tag)

    def set_timeout(self, timeout: timedelta) -> None:
        self._use(self._group.with_timeout(timeout.total_seconds()))

    def abort(self) -> None:
        self._group.abort("its program called abort")
        # Closing could only report the abort.
        with contextlib.suppress(Error):
            self._close()

    def shutdown(self) -> None:
        # An exception would leave torch's list of groups half cleared, and the program unable to initialise again.
        try:
            self._close()
        except Error as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)

    def _get_sequence_number_for_group(self) -> int:
        """Torch labels calls with this in its profiler and its debugging wrapper."""
        return self._call_count

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero, so there is nothing to agree on."""

    def _close(self) -> None:
        self.is_open = False
        self._group.close()

    def _monitored_barrier(self, timeout: timedelta | None) -> None:
        seconds = self._group.timeout if timeout is None or timeout < _NO_TIME else timeout.total_seconds()
        try:
            self._group.with_timeout(seconds).barrier()
        except Error as error:
            raise from_monitored_barrier(error, self._rank, self._size, seconds) from None

    def _use(self, group: Group) -> None:
        self._group, self._start = group, group.start

    def _begin(self, name: str, inputs: Tensors, opts: Any) -> tuple[Calls[Any, Any], Any]:
        """The calls that `opts` asks for, blocking or not, and the profiler's record if it is on."""
        self._call_count += 1
        if self._copying:
            self._await_copies_to(inputs)
        record = _record(name, inputs)
        if (timeout := opts.timeout) <= _NO_TIME:
            return self._start if opts.asyncOp else self._group, record
        group = self._group.with_timeout(timeout.total_seconds())
        return group.start if opts.asyncOp else group, record

    def _await_copies_to(self, tensors: Tensors) -> None:
        """Calls on one tensor take effect in order, even when an earlier one works on a stand-in for it."""
        for earlier in list(self._copying):
            if earlier.will_copy_to(tensors):
                earlier.finish()

    def _end(self, started: Sequence[Call | None], outputs: Tensors, copies: Copies, record: Any) -> Work | None:
        """`started` has what the library's calls returned, which is None for a blocking one."""
        if started and started[0] is None:
            if copies:
                copy_back(copies)
            if record is not None:
                Work(self._group, [], outputs, [], record, is_ordered=False).wait()
            return None
        calls = [call for call in started if call is not None]
        work = Work(self._group, calls, outputs, copies, record, is_ordered=self._is_ordered)
        if copies:
            self._copying.add(work)
        return work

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
    ) -> Work | None:
        """Makes a call from `inputs` to `outputs`. With `blocks` they form pairs, cut as `memory` says."""
        calls, record = self._begin(name, inputs, opts)
        self._await_copies_to(outputs)
        copies: Copies = []
        sources, targets = readable(inputs, factor), writable(outputs, copies)
        source_blocks, target_blocks = blocks or (1, 1)

        def make(sources: Tensors, targets: Tensors) -> Call | None:
            source, target = _memory_or_none(sources, source_blocks), _memory_or_none(targets, target_blocks)
            try:
                return method(calls, source, target, *arguments)
            except Error as error:
                # The library works in place where an input is its own block of the output, and refuses other overlaps.
                if error.kind != "invalid_argument" or not overlap([*sources, *targets]):
                    raise
            return method(calls, memory([dense_copy(tensor) for tensor in sources], source_blocks), target, *arguments)

        started = [make(sources[run], targets[run]) for run in (_runs(sources) if blocks else [slice(None)])]
        return self._end(started, outputs, copies, record)

    def _run_sparse(self, name: str, tensor: Tensor, opts: Any, run: Callable[..., None], *arguments: object) -> Work:
        record, timeout = _record(name, [tensor]), opts.timeout
        run(
            self._group if timeout <= _NO_TIME else self._group.with_timeout(timeout.total_seconds()),
            tensor,
            *arguments,
        )
        if tensor.is_cuda:
            torch.cuda.current_stream(tensor.device).synchronize()
        return Work(self._group, [], [tensor], [], record, is_ordered=False)

    def _receive(self, name: str, tensor: Tensor, source: int | None, tag: int) -> Work:
        record = _record(name, [tensor])
        copies: Copies = []
        call = self._start.receive(memory(writable([tensor], copies)), source, _unsigned(tag))
        return Work(self._group, [call], [tensor], copies, record, is_ordered=False, expected_count=tensor.numel())

    def _peer(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise refusal(f"rank {rank} is outside a group of {self._size} ranks")
        return rank

    def _counts(self, name: str, tensors: Tensors) -> list[int]:
        if len(tensors) != self._size:
            raise refusal(f"{name}: a list has {len(tensors)} tensors, but the group has {self._size} ranks")
        return [tensor.numel() for tensor in tensors]

    def _root_list(self, name: str, lists: Sequence[Tensors], own: Tensor, root: int) -> Tensors:
        if self._rank != root:
            return []
        if (counts := self._counts(name, _only(lists))) != [own.numel()] * self._size:
            raise refusal(f"{name}: every tensor of the list must have {own.numel()} elements, but they have {counts}")
        return lists[0]

    def _check_blocks(self, name: str, wholes: Tensors, blocks: Tensors) -> None:
        whole_counts, block_counts = [whole.numel() for whole in wholes], [block.numel() for block in blocks]
        if whole_counts != [count * self._size for count in block_counts]:
            raise refusal(f"{name}: {whole_counts} elements are not {self._size} times {block_counts}")

    def _split(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        """The elements for each rank, given the rows for each or, to share them evenly, none."""
        length = tensor.shape[0] if tensor.dim() else 1
        rows = rows if len(rows) else [length // self._size] * self._size
        if len(rows) != self._size or sum(rows) != length or min(rows) < 0:
            raise refusal(f"all_to_all: {length} rows do not split into {list(rows)} for {self._size} ranks")
        return [int(count) * tensor.shape[1:].numel() for count in rows]


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1 or isinstance(items, Tensor):
        raise refusal("the call takes a list of one entry; for several devices in one process, see allhands.cuda")
    return items[0]


def _reduction(opts: Any) -> tuple[str, Factor]:
    op = opts.reduceOp
    name = _OPS.get(op.op.value)
    if name is not None:
        return name, None
    if op.op != c10d.ReduceOp.PREMUL_SUM:
        raise refusal(f"{op.op} is not a reduction")
    # Only the pickled form has the factor in every version of torch.
    return "sum", op.__getstate__()[1]


def _record(name: str, inputs: Tensors) -> Any:
    return torch.autograd._record_function_with_args_enter(f"{NAME}:{name}", *inputs) if _is_profiling() else None


def _runs(tensors: Tensors) -> list[slice]:
    """Cuts a list where the type or the device changes, since one call has one of each."""
    kinds = [(tensor.dtype, tensor.device) for tensor in tensors]
    starts = [index for index, kind in enumerate(kinds) if index == 0 or kind != kinds[index - 1]]
    return [slice(start, end) for start, end in itertools.pairwise([*starts, len(tensors)])]


def _memory_or_none(tensors: Tensors, blocks: int) -> Memory | None:
    return memory(tensors, blocks) if tensors else None


def _unless_equal(counts: list[int]) -> list[int] | None:
    return None if len(set(counts)) == 1 else counts


def _unsigned(tag: int) -> int:
    return tag % 2**64
