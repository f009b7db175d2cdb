"""Launching Triton's kernels on a GPU, or where there is none, interpreting them on CPU tensors."""

import contextlib
import importlib.util
from unittest import mock

import pytest
import torch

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
            from interpreter import interpreting

            stack.enter_context(mock.patch.object(backends, "runs_triton", lambda device: True))
            launch = stack.enter_context(interpreting())
        yield launched
