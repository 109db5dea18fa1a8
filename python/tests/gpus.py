"""A rank's GPU: the machine's own, or the stand-in driver with as much of `torch.cuda` as the backend uses."""

import contextlib
import ctypes
import mmap
from ctypes import byref, c_size_t
from functools import partial

import torch

from allhands.torch import _queued, _side_streams, _tensors, _work

_DEVICE_MAP = 2


class Gpu:
    """The real one."""

    def __init__(self, library="libcuda.so.1"):
        self._driver, self._pages = ctypes.CDLL(library), []

    def tensor(self, values):
        return torch.tensor(values, device="cuda")

    def call(self, name, *arguments):
        assert getattr(self._driver, name)(*(c_size_t(a) if isinstance(a, int) else a for a in arguments)) == 0, name

    @contextlib.contextmanager
    def holding(self):
        """Keeps the current stream from running what is queued in the block."""
        self._pages.append(page := mmap.mmap(-1, mmap.PAGESIZE))
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        self.call("cuMemHostRegister_v2", address, mmap.PAGESIZE, _DEVICE_MAP)
        self.call("cuStreamWaitValue32_v2", torch.cuda.current_stream().cuda_stream, address, 1, 0)
        try:
            yield
        finally:
            page[0] = 1

    def use_one_hardware_queue(self):
        """Only the stand-in can, once it has started."""

    def capture(self, body, stream=None):
        """Returns what replays the graph."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            body()
        return graph.replay


class StandIn(Gpu):
    """Tensors on the CPU pass for the device's. `copy_` and `tolist` first wait for the current stream."""

    def __init__(self, library):
        super().__init__(library)
        self._driver.stand_in_set_mode(b"the host's memory is the devices'", True)
        self._current, self._is_capturing = Stream(self), False
        torch.cuda.Stream = lambda device=0, priority=0: Stream(self, priority)
        torch.cuda.Event = partial(Event, self)
        torch.cuda.current_stream = lambda device=0: self._current
        torch.cuda.current_device = lambda: 0
        torch.cuda.stream, torch.cuda.set_stream = self._using, partial(setattr, self, "_current")
        torch.cuda.is_current_stream_capturing = lambda: self._is_capturing
        torch.cuda.synchronize = lambda device=0: self.call("cuCtxSynchronize")
        torch._C._cuda_getCurrentRawStream = lambda device: self._current.cuda_stream
        torch._C._cuda_getCurrentStream = torch._C._cuda_getCurrentRawStream
        torch.Tensor.is_cuda, torch.Tensor.is_cpu, torch.Tensor.get_device = True, False, lambda tensor: 0
        torch.Tensor.copy_, torch.Tensor.tolist = map(self._in_order, (torch.Tensor.copy_, torch.Tensor.tolist))
        _queued.Future = _work.Future = Future
        _side_streams._byte_copy = lambda device: lambda: None
        self._kept = []
        _tensors._empty_like = lambda tensor, make=_tensors._empty_like: self._keep(make(tensor))

    def tensor(self, values):
        return self._keep(torch.tensor(values))

    def call(self, name, *arguments):
        # Torch has its context on every thread.
        super().call("cuCtxSetCurrent", 1)
        super().call(name, *arguments)

    def use_one_hardware_queue(self):
        self._driver.stand_in_set_mode(b"one hardware queue", True)

    def capture(self, body, stream=None):
        graph, executable = c_size_t(), c_size_t()
        torch.cuda.synchronize()
        with self._using(stream := stream or Stream(self)):
            self.call("cuStreamBeginCapture_v2", stream.cuda_stream, 0)
            self._is_capturing = True
            body()
            self._is_capturing = False
            self.call("cuStreamEndCapture", stream.cuda_stream, byref(graph))
        self.call("cuGraphInstantiateWithFlags", byref(executable), graph, 0)
        return lambda: self.call("cuGraphLaunch", executable, self._current.cuda_stream)

    @contextlib.contextmanager
    def _using(self, stream):
        previous, self._current = self._current, stream or self._current
        try:
            yield
        finally:
            self._current = previous

    def _keep(self, tensor):
        """The CPU's memory is not freed in a stream's order, so it is never freed."""
        self._kept.append(tensor.untyped_storage())
        return tensor

    def _in_order(self, method):
        def waiting(*arguments):
            self._current.synchronize()
            return method(*arguments)

        return waiting


class Future(torch.futures.Future):
    """With devices, torch's own makes those who wait follow the stream that completed it. Here `tolist` does, on its
    value."""

    def __init__(self, devices=()):
        super().__init__()
        self._has_devices = bool(devices)

    def set_result(self, result):
        if self._has_devices:
            end = torch.cuda.current_stream().record_event()
            for tensor in result:
                tensor.tolist = partial(_tolist_after, end, tensor.detach())
        super().set_result(result)


def _tolist_after(event, tensor):
    torch.cuda.current_stream().wait_event(event)
    return tensor.tolist()


class Stream:
    device = device_index = 0

    def __init__(self, gpu, priority=0):
        gpu.call("cuStreamCreate", byref(handle := c_size_t()), 0)
        self._gpu, self.cuda_stream, self.priority = gpu, handle.value, priority

    def record_event(self, event=None):
        event = event or Event(self._gpu)
        self._gpu.call("cuEventRecord", event.handle, self.cuda_stream)
        return event

    def wait_event(self, event):
        self._gpu.call("cuStreamWaitEvent", self.cuda_stream, event.handle, 0)

    def synchronize(self):
        self._gpu.call("cuStreamSynchronize", self.cuda_stream)


class Event:
    def __init__(self, gpu):
        self._gpu, self.handle = gpu, c_size_t()
        gpu.call("cuEventCreate", byref(self.handle), 0)

    def record(self, stream):
        stream.record_event(self)

    def wait(self, stream):
        stream.wait_event(self)

    def query(self):
        return self._gpu._driver.cuEventQuery(self.handle) == 0
