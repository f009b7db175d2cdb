"""The CPU's attention and its gradients, against whole matrices of scores in float64."""

import math
from unittest import mock

import pytest
import torch
from kernel_cases import assert_attends, attention_and_gradients, attention_inputs

from pagemoe.kernels.attention import attend_on_cpu
from pagemoe.kernels.matrix import cpu_kernels
from support import assert_same_bits


@pytest.fixture(autouse=True)
def without_amx(monkeypatch):
    monkeypatch.setattr("pagemoe.kernels.attention.cpu_has_amx", lambda: False)


def window(queries, keys, size):
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return ((behind >= 0) & (behind < size))[None, None]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("key_heads", "key_size", "value_size"), [(12, 48, 16), (4, 64, 64), (1, 48, 1168)])
def test_causal_attention_takes_any_sharing_and_sizes(dtype, key_heads, key_size, value_size):
    assert_attends(*attention_inputs(70, 70, key_heads, key_size, value_size, dtype), None, None)


@pytest.mark.parametrize("queries", [2, 75])
def test_a_window_over_a_cache_has_sinks(queries):
    sinks = torch.tensor([-math.inf, -3.0, 0.0, 2.0, 9.0, 200.0] * 2)
    assert_attends(*attention_inputs(queries, 203), window(queries, 203, 90), sinks)


def test_each_row_has_its_own_padding_and_a_query_that_sees_nothing_gives_zeros():
    seen = window(70, 70, 70).repeat(2, 1, 1, 1)
    seen[1, ..., :66] = False
    assert not assert_attends(*attention_inputs(70, 70), seen, None)[1, :66].any()


def test_packed_sequences_see_only_themselves():
    owner = torch.repeat_interleave(torch.tensor([3, 90, 1, 56]))
    assert_attends(*attention_inputs(150, 150), window(150, 150, 150) & (owner[:, None] == owner), None)


def test_threads_change_no_bit():
    arguments = attend_on_cpu, (*attention_inputs(70, 70), None), None
    expected = attention_and_gradients(*arguments)
    with mock.patch.object(cpu_kernels(), "use_threads", return_value=7):  # whatever this machine has
        assert_same_bits(attention_and_gradients(*arguments), expected)


def test_a_key_that_is_not_a_number_spoils_just_the_queries_that_see_it():
    query, key, value = attention_inputs(70, 70)
    key[:, :, 9, 3] = math.nan
    finite = attend_on_cpu(query, key, value, None, None, 0.3).isfinite()
    assert finite[:, :9].all() and not finite[:, 9:].any()


def test_gaps_odd_heads_and_fp32_are_left_to_torch():
    inputs = attention_inputs(9, 9)
    for gap in (1, 5):
        seen = window(9, 9, 9)
        seen[..., 7, gap] = False
        assert attend_on_cpu(*inputs, seen, None, 0.3) is None
    assert attend_on_cpu(*attention_inputs(9, 9, key_size=72), None, None, 0.3) is None
    assert attend_on_cpu(*attention_inputs(9, 9, dtype=torch.float32), None, None, 0.3) is None
