"""The Triton kernel against float64 dequantise-then-multiply, on a GPU or else under Triton's interpreter."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from kernel_cases import CASES, assert_product, case, exact_weights
from safetensors.torch import load_file, save_file

from pagemoe.kernels.matrix import cuda_kernel_passes

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")]

SHAPES = {"ragged": (131, 352, 1, torch.float32), "narrow": (5, 32, 3, torch.bfloat16)}


def child(task, folder, **environment):
    script = Path(__file__).with_name("triton_child.py")
    done = subprocess.run([sys.executable, script, task, folder], env=os.environ | environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def operands(name, shape):
    rows, columns, tokens, dtype = SHAPES[shape]
    return case(name, rows, columns), torch.randn(tokens, columns, generator=torch.Generator().manual_seed(1)).to(dtype)


@pytest.fixture(scope="module")
def products(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    for name in CASES:
        for shape in SHAPES:
            matrix, x = operands(name, shape)
            given = {"data": matrix.data, "scales": matrix.scales, "block": torch.tensor(matrix.format.block), "x": x}
            save_file(given, folder / f"{name}-{shape}")
    child("multiply", folder, TRITON_INTERPRET="0" if torch.cuda.is_available() else "1")
    return folder


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", CASES)
def test_few_rows_multiply_straight_from_the_stored_weights(products, name, shape):
    (matrix, x), found = operands(name, shape), load_file(products / f"{name}-{shape}.out")["y"]
    assert found.dtype == x.dtype
    assert_product(found, x, exact_weights(matrix), torch.finfo(x.dtype).eps / 2)


def test_every_format_compiles_for_a_gpu_without_fp8_or_bf16(tmp_path):
    """The interpreter accepts Python that the compiler does not."""
    child("compile", tmp_path, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path / "cache"))
    binaries = {path.read_bytes() for path in tmp_path.glob("*.cubin")}
    assert len(binaries) == 4 and all(binary.startswith(b"\x7fELF") for binary in binaries)


def test_a_kernel_that_gives_wrong_answers_is_not_used(monkeypatch):
    wrong = SimpleNamespace(multiply=lambda matrix, x: 1.001 * x @ exact_weights(matrix).float().T)
    monkeypatch.setitem(sys.modules, "pagemoe.kernels.triton.products", wrong)
    with pytest.warns(UserWarning, match="int4 kernel failed the check"):
        assert not cuda_kernel_passes.__wrapped__(CASES["int4"], torch.device("cpu"))
