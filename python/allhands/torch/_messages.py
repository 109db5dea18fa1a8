"""The sends and receives of torch.distributed in terms of the library's. Names and arguments are torch's."""

import contextlib

from torch import Tensor

from allhands.torch._completer import Call
from allhands.torch._member import Member
from allhands.torch._queued import QueuedWork
from allhands.torch._receiving import QueuedReceive
from allhands.torch._tensors import Copies, Tensors, dense_copy, memory, only, readable, writable
from allhands.torch._work import Label, Work


class Messages(Member):
    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Work:
        tensor, destination = only(tensors), self._peer(dstRank)
        label = self._label("send", tensor)
        if destination == self._rank:
            self._own_messages.send(dense_copy(tensor, None, self._pending.await_writes), tag)
            return self._hand_out(Work(label, [], tensors, []))
        dense = readable([tensor], None, self._pending.await_writes)
        call = self._start.send(memory(dense), destination, _unsigned(tag))
        with contextlib.suppress(IndexError):
            while self._sends[0].is_done():
                self._sends.popleft()
        self._sends.append(call)
        if label.device is not None and call._is_queued:
            # It never waits for its peer, so it needs no side stream.
            if label.record is not None:
                Work(label, [], tensors, []).wait()
            return self._hand_out(QueuedWork(label._replace(record=None), [call], tensors, label.device))
        return self._hand_out(Work(label, [call], tensors, []))

    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> Work:
        return self._receive("recv", only(tensors), self._peer(srcRank), tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._receive("recvAnySource", only(tensors), None, tag)

    def _receive(self, name: str, tensor: Tensor, source: int | None, tag: int) -> Work:
        label = self._label(name, tensor)
        copies: Copies = []
        dense = writable([tensor], copies)
        call: Call
        if source == self._rank:
            call = self._own_messages.receive(dense[0], tag, self.group.timeout)
        elif label.device is None or source is None:
            call = self._start.receive(memory(dense), source, _unsigned(tag))
        else:
            call, delivery = self._start._receive_early(memory(dense), source, _unsigned(tag))
            if delivery is not None:
                work = QueuedReceive(label, call, delivery, (source, tag), tensor, copies, self._receives)
                return self._hand_out(work)
        return self._hand_out(Work(label, [call], [tensor], copies, expected_count=tensor.numel()))

    def _label(self, name: str, tensor: Tensor) -> Label:
        """It names a device only if the message may be queued there."""
        self._call_count += 1
        self._streams.check_replays()
        device = tensor.get_device() if self._streams.is_ordered and tensor.is_cuda else None
        if device is not None:
            self._streams.note_use(device)
        return Label(self.group, name, self._call_count, self._record(name, [tensor]), device)


def _unsigned(tag: int) -> int:
    return tag % 2**64
