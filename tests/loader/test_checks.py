"""Logits that are not finite are an error on every path, and a context that is too long is warned of."""

import shutil
import warnings

import pytest
import stand_in
import torch
from safetensors.torch import load_file, save_file
from training_support import build, cli, text_file

from pagemoe.loader.checks import FiniteScores, longest_context
from pagemoe.pager.errors import PagemoeError
from support import load_stock, tiny_config

IDS = torch.tensor([[5, 6, 7]])


@pytest.fixture(scope="module", params=["model.layers.0.self_attn.o_proj.weight", "lm_head.weight"])
def broken(request, talker, tmp_path_factory):
    """One NaN spoils every logit or only one."""
    folder = shutil.copytree(talker, tmp_path_factory.mktemp("broken") / "model")
    tensors = load_file(talker / "model.safetensors")
    tensors[request.param][9, 0] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("options", [{"do_sample": False}, {"do_sample": True}, {"num_beams": 2}])
def test_generate_refuses_logits_that_are_not_finite(broken, options):
    with pytest.raises(PagemoeError, match="not finite"):
        build(broken).generate(IDS, max_new_tokens=3, **options)


def test_the_commands_refuse_them_too(broken, tmp_path):
    for words in (["generate", "--prompt", "a", "--temperature", 0], ["eval", "--data", text_file(tmp_path)]):
        outcome = cli(words[0], broken, *words[1:], *["--seq-len", 64] * (words[0] == "eval"))
        assert outcome.status == 1 and "not finite" in outcome.err.splitlines()[-1]


def test_banned_tokens_and_the_callers_own_processors_are_left_alone(tiny):
    def favour(_, scores):
        return scores.index_fill(1, torch.tensor([11, 12]), 50.0)

    options = {"max_new_tokens": 3, "do_sample": False, "suppress_tokens": [13]}
    expected = load_stock(tiny).generate(IDS, None, [favour], **options)
    assert expected[0, 3:].tolist() == [11] * 3
    assert torch.equal(build(tiny).generate(IDS, None, [favour], **options), expected)
    assert torch.equal(build(tiny).generate(IDS, logits_processor=[favour], **options), expected)


@pytest.mark.stand_in
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_gpu_is_not_waited_for_at_each_token_and_never_draws_from_them(value):
    guard, good = FiniteScores(), torch.zeros(1, 4, device="cuda")
    bad = torch.tensor([[0, value, 0, 0]], device="cuda")
    guard(IDS, good)
    with stand_in.counting() as counts:
        passed = [guard(IDS, scores) for scores in (good, bad, good)]
    assert not counts.syncs and torch.cat(passed).isfinite().all()
    with pytest.raises(PagemoeError, match="not finite"):
        guard.check()


def test_a_context_beyond_the_models_positions_is_warned_of(tiny):
    model, ids = build(tiny), torch.zeros((1, 257), dtype=torch.long)
    with torch.no_grad():
        with warnings.catch_warnings(action="error"):
            cache = model(ids[:, :256]).past_key_values
        with pytest.warns(UserWarning, match="longer than the 256 positions"):
            model(ids[:, 256:], past_key_values=cache)
    with pytest.warns(UserWarning, match="longer than the 256 positions"):
        model.train()(ids, labels=ids)


@pytest.mark.parametrize(("original", "longest"), [(256, 1024), (64, 256)])
def test_a_stretched_rotary_embedding_counts(original, longest):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": original, "rope_theta": 1e4}
    assert longest_context(tiny_config(rope_parameters=rope)) == longest
