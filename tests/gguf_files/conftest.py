import functools

import pytest
from gguf_support import write_gguf


@pytest.fixture(scope="session")
def ggufs(tmp_path_factory):
    """By family: a file with a mix of types, and the stock model with its weights. Tests must change neither."""
    folder = tmp_path_factory.mktemp("ggufs")
    return functools.cache(lambda family="qwen3_moe": write_gguf(folder / f"{family}.gguf", family))


@pytest.fixture
def no_kernels(monkeypatch):
    """Each type's are tested once, and not compiled again for every pair that these files mix."""
    monkeypatch.setattr("pagemoe.kernels.matrix.LEAST_WEIGHTS", 1 << 30)
