"""A single reply gives stock `generate`'s tokens, and does no more work than it."""

from contextlib import closing

import pytest
import torch
from serving_support import random_prompt, stock_tokens

import pagemoe
from pagemoe.checkpoint import cache_layers
from pagemoe.checkpoint.byte_tokenizer import byte_tokenizer
from pagemoe.decode.watch import watch
from pagemoe.options import SamplingParams
from pagemoe.serving.generation import generate_text
from pagemoe.serving.prefix_cache import Prefix
from support import save_stock


def generated(model, prompt, count, **options):
    params = SamplingParams(max_new_tokens=count, **options)
    return generate_text(model, byte_tokenizer(), prompt, params, lambda _: None).tokens[len(prompt) :]


@pytest.mark.families
def test_a_reply_is_stocks_and_its_cache_is_never_copied(family, monkeypatch):
    (_, folder), prompt = family, random_prompt(9, 0)
    monkeypatch.delattr(Prefix, "fork")
    monkeypatch.delattr(cache_layers, "prefix_of")
    model = pagemoe.build_paged(folder, "cpu", resident=3)
    with closing(model.pager):
        assert generated(model, prompt, 6) == stock_tokens(folder, prompt, 6)


def test_a_long_prompt_takes_one_pass_and_the_model_is_left_as_it_was(tiny):
    model, lengths = pagemoe.build_paged(tiny, "cpu", resident=1), []
    unchanged = watch(model)  # or a graph that was captured beforehand would be discarded
    with closing(model.pager):
        with model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: lengths.append(ids[0].numel())):
            generated(model, random_prompt(1100, 0), 3)
        assert lengths == [1100, 1, 1] and unchanged()


def test_phimoe_is_computed_again_where_its_rotary_embedding_changes(tmp_path):
    factors = {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "short_mscale": 1.0, "long_mscale": 4.0}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 8, **factors}
    save_stock(tmp_path, "phimoe", num_local_experts=8, rope_parameters=rope, original_max_position_embeddings=8)
    model, prompt = pagemoe.build_paged(tmp_path, "cpu"), random_prompt(5, 0)
    with closing(model.pager):
        assert generated(model, prompt, 16) == stock_tokens(tmp_path, prompt, 16)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("stand_in", "cuda")]
)
def test_on_a_device_a_seed_gives_the_sample_of_transformers_generate(kind, tiny):
    model, prompt = pagemoe.build_paged(tiny, "cuda", resident=3), random_prompt(5, 0)
    model.generation_config.update(suppress_tokens=[7], min_new_tokens=3, do_sample=True, top_p=0.9)
    with closing(model.pager):
        found = generated(model, prompt, 4, seed=2, repetition_penalty=1.3, logit_bias={7: 9.0})
        torch.manual_seed(2)
        expected = model.generate(torch.tensor([prompt], device="cuda"), max_new_tokens=4, repetition_penalty=1.3)
    assert prompt + found == expected[0].tolist()
