"""The CPU's kernel for a delta net's prefill, against stock transformers."""

from unittest import mock

import pytest
import torch
from quant_support import run, tokens

import pagemoe
from pagemoe.models import delta_prefill
from support import assert_within, load_stock, save_stock


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 4}
    return save_stock(tmp_path_factory.mktemp("delta"), "qwen3_next", **sizes)


def test_a_prompt_in_pieces_gives_stocks_logits_and_stock_keeps_its_own_function(source):
    model, ids = pagemoe.build_paged(source, "cpu"), torch.cat([tokens(90), tokens(90, seed=1)])
    run(model, ids, [89, 1])  # which makes the checks of first use
    with mock.patch.object(delta_prefill, "delta_rule", wraps=delta_prefill.delta_rule) as kernel:
        expected = run(load_stock(source), ids, [90])[0]
        assert not kernel.called
        assert_within(run(model, ids, [70, 19, 1])[0], expected, 2e-5)
    assert kernel.call_count == 2


def test_gradients_still_reach_the_projections_before_the_rule(source):
    models, ids = (pagemoe.build_paged(source, "cpu"), load_stock(source)), tokens(9)
    for model in models:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    assert_within(*(model.model.layers[0].linear_attn.in_proj_qkvz.weight.grad for model in models), 1e-5)


def test_a_function_with_other_mathematics_is_kept():
    def other(query, key, value, **options):
        return value, options["initial_state"]

    with pytest.warns(UserWarning, match="delta rule's kernel failed the check"):
        assert not delta_prefill._agrees(other)
