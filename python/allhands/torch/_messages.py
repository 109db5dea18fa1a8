"""The sends and receives of torch.distributed in terms of the library's. Names and arguments are torch's."""

import contextlib

from torch import Tensor

from allhands.torch._completer import Call
from allhands.torch._member import Member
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
        else:
            call = self._start.receive(memory(dense), source, _unsigned(tag))
        return self._hand_out(Work(label, [call], [tensor], copies, expected_count=tensor.numel()))

    def _label(self, name: str, tensor: Tensor) -> Label:
        self._call_count += 1
        return Label(self.group, name, self._call_count, self._record(name, [tensor]))


def _unsigned(tag: int) -> int:
    return tag % 2**64
