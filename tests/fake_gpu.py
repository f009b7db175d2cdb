"""A GPU made of CPU tensors and Triton's interpreter, as unhelpful as CUDA's rules allow.

Work runs as late as possible. A graph replays only the kernels and torch operations that it recorded, on the
tensors that they had then, and nothing runs while it is recorded. Its two streams respect only their events.
"""

import random
import threading
from collections import deque
from contextlib import contextmanager
from functools import partial

import torch
from interpreter import interpreting, variant
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pagemoe.decode.graphs.device import Tiles

ORDERS = ("second stream first", "second stream last", "random")
_HOST_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "tensor", "__bool__", "__int__", "__float__", "__index__"}


class CaptureError(RuntimeError):
    pass


class _NoHostReads(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in _HOST_READS:
            raise CaptureError(f"{func.__name__} needs the host, during a capture")
        return func(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    def __init__(self, add):
        super().__init__()
        self._add = add

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        gather = func is torch.ops.aten.index.Tensor and all(i is None or i.dtype == torch.int64 for i in args[1])
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags) and not gather:
            raise CaptureError(f"{func} needs the host, during a capture")
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        held, named = _at_these_addresses((args, kwargs))
        if func._schema.is_mutable:
            self._add(lambda _: func(*held, **named))
            return kwargs.get("out", args[0])
        result = func(*args, **kwargs)
        inputs = {t.untyped_storage().data_ptr() for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        made = [(n, t) for n, t in enumerate(tree_leaves(result)) if t.untyped_storage().data_ptr() not in inputs]
        for _, tensor in made:
            tensor.fill_(torch.nan) if tensor.is_floating_point() else None

        def again(_):
            found = tree_leaves(func(*held, **named))
            for n, tensor in made:
                tensor.copy_(found[n])

        if made and "empty" not in func.__name__:
            self._add(again)
        return result


def _at_these_addresses(values):
    """Aliases that do not follow a parameter whose `data` is replaced."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, values)


class _Event:
    def __init__(self):
        self.fired = False


class FakeGpu:
    """Both the `Device` of the graphs and the `Link` of the pager."""

    tiles = Tiles(
        matrix=(128, 64), values=4096, splits=1, positions=64, pullers=1, words=1 << 13
    )  # few, since each is slow

    def __init__(self, order=ORDERS[1]):
        self.order, self.pinned, self.variants = order, {}, set()
        self.replays = self.captures = self.reads = 0
        self.copy_engine = _FakeLink(self)
        self._queue, self._lock, self._rng = deque(), threading.RLock(), random.Random(0)
        self._graph, self._stream = None, 0

    @contextmanager
    def current(self):
        try:
            yield
        finally:
            self.finish()  # torch operations outside a graph run at once, so they must not overtake the queue

    def launch(self, kernel, grid, *arguments, **constants):
        self.variants.add(variant(kernel, arguments, constants))
        held = _at_these_addresses(arguments)
        self._add(lambda run: run(kernel, grid, *held, **constants))

    @contextmanager
    def second_stream(self):
        self._stream = 1
        try:
            yield
        finally:
            self._stream = 0

    def mark(self):
        self._add(("mark", event := _Event()))
        return event

    def wait(self, event):
        self._add(("wait", event))

    def run(self, work):
        self._queue.append(partial(self._replay, self._record(work)))
        self.finish()

    def capture(self, work):
        self.run(work)
        streams = self._record(work)
        self.captures += 1

        def replay():
            self.replays += 1
            self._queue.append(partial(self._replay, streams))

        return replay

    def write(self, target, values):
        self._refuse_in_capture()
        piecewise = torch.from_numpy(values.copy())
        assert (piecewise.shape, piecewise.dtype) == (target.shape, target.dtype)
        self._queue.append(lambda _: target.copy_(piecewise))

    def read(self, source):
        self._refuse_in_capture()
        self.finish()
        self.reads += 1
        return source.numpy().copy()

    def finish(self, until=None):
        with self._lock:
            if self._queue and not (until and until.fired):
                with interpreting() as run, torch.no_grad():
                    while self._queue and not (until and until.fired):
                        self._queue.popleft()(run)

    def _refuse_in_capture(self):
        if self._graph is not None:
            raise CaptureError("a transfer with the host, during a capture")

    def _add(self, item):
        (self._queue if self._graph is None else self._graph[self._stream]).append(item)

    def _record(self, work):
        self._graph = streams = [], []
        try:
            with _NoHostReads(), _Recorder(self._add):
                work()
        finally:
            self._graph = None
        first, second = streams
        if second and not (_is(second[0], "wait") and _is(second[-1], "mark") and ("wait", second[-1][1]) in first):
            raise CaptureError("the second stream must start from an event of the first, and end in one")
        return streams

    def _replay(self, streams, run):
        queues, fired = [deque(stream) for stream in streams], set()
        while any(queues):
            ready = [q for q in queues if q and not (_is(q[0], "wait") and q[0][1] not in fired)]
            picks = dict(zip(ORDERS, (ready[-1], ready[0], self._rng.choice(ready)), strict=True))
            item = picks[self.order].popleft()
            if _is(item, "mark"):
                fired.add(item[1])
            elif callable(item):
                item(run)


def _is(item, kind):
    return isinstance(item, tuple) and item[0] == kind


class _FakeLink:
    def __init__(self, gpu):
        self._gpu = gpu

    def pin(self, memory):
        self._gpu.pinned[memory.data_ptr()] = memory.nbytes

    def unpin(self, memory):
        del self._gpu.pinned[memory.data_ptr()]

    def mark(self):
        event = _Event()
        self._gpu._queue.append(lambda _: setattr(event, "fired", True))
        return event

    def copy(self, target, source, after):
        if not after.fired:
            self._gpu.finish(until=after)
        target.copy_(source)
