"""The products of a backward pass on the CPU, against float64."""

from unittest import mock

import pytest
import torch
from kernel_cases import CASES, DENSE, PUBLISHED, assert_product, assert_pulls, case

from pagemoe.kernels.matrix import Matrix, cpu_kernels
from pagemoe.kernels.pulling import pull, pull_into, transpose
from support import assert_same_bits


@pytest.mark.parametrize("name", [*DENSE, *CASES, *PUBLISHED])
def test_gradients_pass_through_every_format(name):
    assert_pulls(name, 17)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_any_number_of_tokens_fills_tiles_rightly(dtype):
    for tokens in (*range(1, 15), 25, 67):
        assert_pulls(str(dtype).removeprefix("torch."), tokens, dtype)


def test_a_target_is_added_to_unless_it_is_fresh_and_nothing_past_it_is_touched():
    dy, x, room = torch.randn(5, 20).bfloat16(), torch.randn(5, 64).bfloat16(), torch.full((21, 64), torch.nan)
    pull_into(room[:20], transpose(dy), Matrix(x), fresh=True, scale=0.5)
    pull_into(room[:20], transpose(dy), Matrix(x), fresh=False, scale=0.25)
    assert_product(room[:20] / 0.75, dy.T, x.double().T)
    assert room[20].isnan().all()


@pytest.mark.parametrize("name", ["bfloat16", "Q4_K"])
def test_neither_threads_nor_other_tokens_change_a_bit(name):
    matrix, dy = case(name, 96, 768), torch.randn(40, 96).bfloat16()
    expected = pull(dy, matrix)
    for threads, tokens in ((7, 40), (5, 3), (64, 1)):
        with mock.patch.object(cpu_kernels(), "use_threads", return_value=threads):  # whatever this machine has
            assert_same_bits(pull(dy[:tokens], matrix), expected[:tokens])
