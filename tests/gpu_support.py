"""A stand-in for a GPU: Triton's interpreter on CPU tensors, behind a stream that runs late and a link with events."""

import contextlib
import importlib.util
import random
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch
from fake_link import FakeCopyEngine
from torch.utils._python_dispatch import TorchDispatchMode

from pagemoe.kernels import backends

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
KERNEL_MARKS = [
    pytest.mark.kernels,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton"),
    pytest.mark.filterwarnings("error:.*failed the check"),
]


@contextlib.contextmanager
def kernels_in_use():
    """Make the engine take its GPU path on `DEVICE`. Yields the names of the kernels launched."""
    launched, launch = [], backends.launch

    def counted(kernel, *arguments, **options):
        launched.append(kernel.__name__)
        launch(kernel, *arguments, **options)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(backends, "launch", counted))
        if not ON_GPU:
            stack.enter_context(mock.patch.object(backends, "runs_triton", lambda device: True))
            launch = stack.enter_context(_interpreting_products())
        yield launched


@contextlib.contextmanager
def _interpreting_products():
    """Triton 3.6's interpreter multiplies bf16 as integers, and under numpy 2.4 cannot loop up to a variable."""
    import triton.language as tl
    from interpreter import interpreting
    from triton.runtime.interpreter import InterpreterBuilder

    dot = InterpreterBuilder.create_dot

    def widening_dot(builder, left, right, *rest):
        return dot(builder, builder.cast_impl(left, tl.float32), builder.cast_impl(right, tl.float32), *rest)

    with (
        interpreting() as run,
        mock.patch.object(InterpreterBuilder, "create_dot", widening_dot),
        mock.patch.object(tl.tensor, "__index__", lambda self: self.handle.data.item()),
    ):
        yield run


class LateGpu(FakeCopyEngine, TorchDispatchMode):
    """Kernels run late and in order on a thread, and copies are slow, so a missing wait meets the wrong bytes.

    It is its own link. torch's operations cannot be queued, so each first waits for the stream.
    """

    def __init__(self, seed=0):
        super().__init__()
        self.copies, self._rng, self._queued = [], random.Random(seed), []

    def adopt(self, pager):
        """Plan for this pager as for a GPU's, with a host cache."""
        planner = pager.cache.planner
        assert planner.plan
        planner._machine, pager.cache.copy_engine = replace(planner._machine, device=1 << 32), self
        planner.invalidate()

    @contextlib.contextmanager
    def running(self):
        launch = backends.launch

        def late(*arguments, **options):
            self._queued.append(self._stream.submit(lambda: (self._dawdle(), launch(*arguments, **options))))

        with mock.patch.object(backends, "launch", late), self:
            yield
            self.synchronize()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and "empty" not in operation.__name__:
            self.synchronize()
        return operation(*args, **kwargs or {})

    def synchronize(self):
        while self._queued:
            self._queued.pop(0).result()

    def copy(self, target, source, after):
        direction = "down" if self._pins_over(target) else "up"
        super().copy(target, source, after)
        self.copies.append(direction)

    def _dawdle(self):
        time.sleep(self._rng.choice([0, 0, 0.002]))
