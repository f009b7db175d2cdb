import gguf
import numpy as np
import pytest
import torch
from gguf_support import TYPES

from pagemoe.kernels.matrix import Matrix
from pagemoe.quant.gguf import FORMATS
from pagemoe.quant.gguf_views import HeadOrder, Mixed, with_columns_restored

ROWS = 131  # a matrix that the kernels take, and no multiple of the rows that they read at once


def sample(kind, columns, rows=ROWS):
    """Random blocks, and what the `gguf` package makes of them."""
    (data,) = TYPES[kind].sample(rows, columns, torch.Generator().manual_seed(0))
    return data, torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind]))


def check_products(matrix, weights, dtypes=(torch.bfloat16,)):
    assert matrix.suits_kernels == (matrix.format.cpu_decoder is not None)
    assert torch.equal(matrix.format.dequantise(*matrix.tensors), weights)
    for dtype in dtypes:
        assert torch.equal(matrix.dense(dtype), weights.to(dtype))
        for tokens in (1, 3, 21):
            x = torch.randn(tokens, weights.shape[1], generator=torch.Generator().manual_seed(tokens)).to(dtype)
            expected = x.double() @ weights.double().T
            error = (matrix.apply(x) - expected).norm() / expected.norm()
            assert error < (1e-6 if dtype == torch.float32 else 2**-8), (dtype, tokens)


def test_numbers_and_block_sizes_are_ggmls():
    for number, format in FORMATS.items():
        kind = gguf.GGMLQuantizationType(number)
        assert (format.name, tuple(format.unit)) == (kind.name, gguf.GGML_QUANT_SIZES[kind])


@pytest.mark.parametrize("kind", TYPES)
def test_every_type_multiplies_by_the_weights_that_the_gguf_package_reads(kind):
    data, weights = sample(kind, 512 if TYPES[kind].unit.columns == 256 else 512 + 96)
    assert weights.isfinite().all() and weights.count_nonzero() > weights.numel() / 2
    dtypes = (torch.bfloat16, torch.float32) if kind in ("Q4_K", "Q8_0") else (torch.bfloat16,)
    check_products(Matrix(data, format=TYPES[kind]), weights, dtypes)


@pytest.mark.parametrize("kinds", [("Q4_K", "Q6_K"), ("Q8_0", "IQ4_XS")], ids=" ".join)
def test_rows_of_two_types_make_one_matrix(kinds):
    format, (first, second) = Mixed(kinds=tuple(map(TYPES.get, kinds))), (sample(kind, 512, 66) for kind in kinds)
    data, types = torch.cat(format.padded([first[0], second[0]])), torch.cat(format.types([66, 66]))
    order = torch.randperm(132, generator=torch.Generator().manual_seed(0))
    check_products(Matrix(data[order], types[order], format), torch.cat([first[1], second[1]])[order])


@pytest.mark.parametrize(("kind", "repeats"), [("Q6_K", 2), ("Q8_0", 3)])
def test_columns_move_between_heads_without_quantising_again(kind, repeats):
    data, weights = sample(kind, repeats * 4 * 128)
    format, moved = with_columns_restored(TYPES[kind], HeadOrder(4, repeats, 128))
    columns = np.arange(weights.shape[1]).reshape(repeats, 4, 128).swapaxes(0, 1).flatten()
    check_products(Matrix(moved.restore(data, 1), format=format), weights[:, columns])
