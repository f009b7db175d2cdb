"""The CPU kernels and their torch fallback, against float64 dequantise-then-multiply."""

import math
import sys
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest
import torch
from kernel_cases import CASES, DENSE, assert_product, case, exact_weights

from pagemoe.kernels import matrix as matrices
from pagemoe.kernels.matrix import FEW_ROWS, Matrix, cpu_kernels
from pagemoe.quant import codes
from pagemoe.quant.formats import Int4
from support import assert_same_bits

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
INTEGERS = ["int8", "int4", "mxfp4"]


@pytest.fixture(autouse=True)
def without_amx(monkeypatch):
    monkeypatch.setattr(matrices, "cpu_has_amx", lambda: False)


def inputs(rows, columns):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(1))


def forbid_torch(matrix):
    matrix.descriptor(torch.bfloat16)  # its first use is checked against torch
    return mock.patch.object(type(matrix.format), "dequantise", side_effect=AssertionError("no kernel was used"))


@pytest.mark.parametrize("rows", [1, FEW_ROWS])
@pytest.mark.parametrize("name", [*CASES, *DENSE])
def test_few_rows_multiply_straight_from_the_stored_weights(name, rows):
    matrix = case(name)
    x = inputs(rows, matrix.shape[1])
    assert_product(matrix.apply_to_few(x), x, exact_weights(matrix))


@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("name", CASES)
def test_half_precision_inputs_are_rounded_to_16_bits_at_most(name, dtype):
    matrix = case(name)
    x = inputs(2, matrix.shape[1]).to(dtype)
    found = matrix.apply_to_few(x)
    assert found.dtype == dtype
    assert_product(found, x, exact_weights(matrix), torch.finfo(dtype).eps / 2, span=32)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", CASES)
def test_the_kernel_dequantises_exactly(name, dtype):
    matrix = case(name)
    expected, start = exact_weights(matrix).float().to(dtype), 2 * matrix.format.block[0]
    with forbid_torch(matrix):
        assert_same_bits(matrix.dense(dtype), expected)
        assert_same_bits(matrix.dense(dtype, slice(start, start + 5)), expected[start : start + 5])


@pytest.mark.parametrize("name", CASES)
def test_many_rows_multiply_both_ways_a_block_at_a_time(name, monkeypatch):
    monkeypatch.setattr(matrices, "_BLOCK_WEIGHTS", 40_000)
    matrix = case(name)
    weights, x, dy = exact_weights(matrix), inputs(37, matrix.shape[1]), inputs(37, matrix.shape[0])
    with forbid_torch(matrix):
        assert_product(matrix.apply(x), x, weights)
        assert_product(matrix.pull(dy), dy, weights.T)


@pytest.mark.parametrize("name", [*CASES, *DENSE])
def test_neither_threads_nor_other_rows_change_a_bit(name):
    matrix = case(name)
    x = inputs(3, matrix.shape[1])
    alone = torch.cat([matrix.apply_to_few(row[None]) for row in x])
    for threads in (2, 7):
        with mock.patch.object(cpu_kernels(), "use_threads", return_value=threads):  # whatever this machine has
            assert_same_bits(matrix.apply_to_few(x), alone)


@pytest.mark.parametrize("name", ["int8", "fp8"])
def test_a_width_that_no_kernel_takes_goes_through_torch(name):
    matrix = case(name, columns=301)
    x = inputs(1, 301)
    assert matrix.apply_to_few(x) is None
    assert_product(matrix.apply(x), x, exact_weights(matrix))


def test_an_input_that_needs_a_gradient_gets_one():
    matrix = case("int8")
    x, dy = inputs(1, matrix.shape[1]).requires_grad_(), inputs(1, matrix.shape[0])
    matrix.apply(x).backward(dy)
    assert_product(x.grad, dy, exact_weights(matrix).T)


def test_a_strided_matrix_is_not_read_as_if_it_were_contiguous():
    weight, x = inputs(320, 352), inputs(1, 320)
    assert_product(Matrix(weight.T).apply(x), x, weight.T.double())


def test_without_numba_torch_gives_the_same_products_after_one_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    cpu_kernels.cache_clear()
    try:
        with pytest.warns(UserWarning, match="CPU kernels failed the check") as caught:
            for matrix in map(case, (*CASES, "float32")):
                x = inputs(1, matrix.shape[1])
                assert matrix.apply_to_few(x) is None
                assert_product(matrix.apply(x), x, exact_weights(matrix))
        assert len(caught) == 1
    finally:
        cpu_kernels.cache_clear()


@pytest.mark.parametrize("rows", [5, 38, 203])
@pytest.mark.parametrize("name", [*CASES, "bfloat16"])
def test_many_half_precision_rows_multiply_straight_from_the_stored_weights(name, rows):
    matrix = case(name)
    x = inputs(rows, matrix.shape[1]).bfloat16()
    found = matrix.apply_to_many(x)
    assert_product(found, x, exact_weights(matrix), torch.finfo(x.dtype).eps / 2, span=256 * (name in INTEGERS))


@pytest.mark.parametrize("name", [*INTEGERS, "bfloat16"])
def test_among_many_rows_neither_threads_nor_other_rows_change_a_bit(name):
    matrix = case(name)
    x = inputs(13, matrix.shape[1]).bfloat16()
    alone = torch.cat([matrix.apply_to_many(row[None]) for row in x])
    with mock.patch.object(cpu_kernels(), "use_threads", return_value=7):
        assert_same_bits(matrix.apply_to_many(x), alone)


@pytest.mark.parametrize("name", INTEGERS)
def test_a_batch_of_jobs_gives_each_the_bits_that_it_gets_alone(name):
    first, second = case(name), case(name, rows=301)
    matrices, x = [first] * 5 + [second] + [first] * 2, inputs(8, first.shape[1])

    def run(*numbers):
        jobs, y = np.stack([matrices[n].descriptor(torch.bfloat16) for n in numbers]), torch.zeros(len(numbers), 301)
        jobs[:, codes.INPUT :] = [(x[n].data_ptr(), row.data_ptr()) for n, row in zip(numbers, y, strict=True)]
        cpu_kernels().multiply(jobs, len(numbers) // 3 + 1)
        return y

    alone = torch.cat([run(n) for n in range(len(x))])
    assert_same_bits(run(*range(len(x))), alone)
    assert_product(alone[5:6], x[5:6], exact_weights(second), span=32)


@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.parametrize("name", INTEGERS)
def test_rounding_takes_inputs_of_every_size_and_hides_none_that_is_not_finite(name, rows):
    matrix = case(name)
    x, weights = inputs(rows, matrix.shape[1]), exact_weights(matrix)
    x[:, 5] *= 1000
    for size in (0.0, 1e-25, 1e25):
        scaled = (x * size).bfloat16()
        assert_product(matrix.apply(scaled), scaled, weights, torch.finfo(scaled.dtype).eps / 2, span=256)
    for spoiler in (math.nan, math.inf):
        x[0, 70] = spoiler
        finite = matrix.apply(x.bfloat16()).isfinite()
        assert not finite[0].any() and finite[1:].all()


def test_the_largest_levels_and_inputs_do_not_overflow():
    matrix = Matrix(torch.full((32, 4096), -128, dtype=torch.int8), torch.ones(32, 1), CASES["int8"])
    for rows in (1, 6):
        assert (matrix.apply(torch.ones(rows, 4096).bfloat16()) == -128 * 4096).all()


def test_a_long_sum_of_blocks_is_not_rounded_at_each(monkeypatch):
    monkeypatch.setattr(matrices, "_BLOCK_WEIGHTS", 32)
    matrix = Matrix(torch.ones(512, 32, dtype=torch.int8), torch.ones(512, 1), CASES["int8"])
    assert (matrix.pull(torch.ones(1, 512).bfloat16()) == 512).all()


@dataclass(frozen=True)
class Miscoded(Int4):
    """Its kernels disagree with its dequantiser."""

    def dequantise(self, data, scales):
        return -super().dequantise(data, scales)


def test_kernels_that_fail_their_check_give_way_after_a_warning():
    matrix = replace(case("int4"), format=Miscoded())
    with pytest.warns(UserWarning, match="int4 kernel failed the check") as caught:
        for _ in range(2):
            assert not matrix.descriptor(torch.bfloat16)[codes.ROUND]
            assert matrix.apply_to_many(inputs(9, matrix.shape[1]).bfloat16()) is None
    assert len(caught) == 2
