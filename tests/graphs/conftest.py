import functools
import importlib.util

import pytest
import torch

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["*.py"]


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The folder of a model that the graphs take, by family. Tests must not change it."""
    from graph_support import save_small

    @functools.cache
    def get(family="qwen3_moe", **changes):
        return save_small(tmp_path_factory.mktemp(family), family, **changes)

    return get


@pytest.fixture
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["fake", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request):
    """A new fake GPU, or None for the real one."""
    from fake_gpu import FakeGpu

    return FakeGpu() if request.param == "fake" else None
