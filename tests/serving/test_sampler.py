"""The sampler picks what stock `generate` picks, whatever the request or the generation config asks for."""

import pytest
import stand_in
import torch
from serving_support import drain, random_prompt, reply_of, stock, stock_tokens, submit

import pagemoe
from pagemoe.options import SamplingParams
from pagemoe.pager.errors import PagemoeError
from pagemoe.serving.sampler import Sampler, draw_ahead
from pagemoe.serving.scoring import scores_of

GREEDY_CONFIGS = [
    {"no_repeat_ngram_size": 1},
    {"encoder_no_repeat_ngram_size": 1},
    {"repetition_penalty": 1.8},
    {"encoder_repetition_penalty": 0.1},
    {"suppress_tokens": list(range(97, 115))},
    {"begin_suppress_tokens": list(range(97, 122))},
    {"bad_words_ids": [[token] for token in range(97, 115)]},
    {"sequence_bias": [[[33], 50.0]]},
    {"forced_eos_token_id": 256},
    {"sequence_bias": [[[256], 50.0]], "min_new_tokens": 4},
    {"sequence_bias": [[[256], 50.0]], "min_length": 30},
    {"exponential_decay_length_penalty": [2, 9.0], "sequence_bias": [[[256], -0.5]]},
    {"guidance_scale": 3.0},
]
SAMPLING_CONFIGS = [{"typical_p": 0.3}, {"min_p": 0.5}, {"epsilon_cutoff": 0.5}, {"top_k": 3, "temperature": 0.6}]


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.3, "top_k": 0, "top_p": 0.7}, {"top_k": 9, "temperature": 1.0, "min_p": 0.3}]
)
@pytest.mark.parametrize("penalty", [1.0, 1.3])  # without one, they share the work
def test_a_seed_gives_the_sample_of_generate_in_any_batch(options, penalty, tiny, open_service):
    service, prompt = open_service(tiny), random_prompt(5, 0)
    options = {"temperature": 0.8, "repetition_penalty": penalty} | options
    sequences = [submit(service, prompt, 12, seed=seed, **options) for seed in (1, 2, 1)]
    drain(service)
    replies = [reply_of(sequence) for sequence in sequences]
    assert replies == [stock_tokens(tiny, prompt, 12, seed=seed, **options) for seed in (1, 2, 1)]
    assert replies[0] != replies[1]


def test_penalties_and_biases_follow_openais_formula(tiny, open_service):
    service, prompt, bias, reply = open_service(tiny), [5, 6, 5], {5: 4.0, 6: 3.0}, []
    sequence = submit(service, prompt, 16, logit_bias=bias, presence_penalty=0.7, frequency_penalty=0.4)
    drain(service)
    for _ in range(16):
        logits = stock(tiny)[0](torch.tensor([prompt + reply])).logits[0, -1].tolist()
        scores = [x + bias.get(t, 0) - 0.4 * reply.count(t) - 0.7 * (t in reply) for t, x in enumerate(logits)]
        reply.append(scores.index(max(scores)))
    assert reply_of(sequence) == reply and 1 < reply.count(5) < 16


@pytest.mark.parametrize("config", GREEDY_CONFIGS + SAMPLING_CONFIGS, ids="-".join)
def test_the_generation_config_is_followed_as_stock_generate_follows_it(config, talker, open_service):
    service, prompt = open_service(talker), [*b"abcdefghijklmnopqrstuvw"]
    seed = 3 if config in SAMPLING_CONFIGS else None
    service.model.generation_config.update(**config, do_sample=seed is not None)
    sequence = submit(service, prompt, 12, temperature=None, seed=seed)
    drain(service)
    expected, without = (stock_tokens(talker, prompt, 12, seed, **options) for options in (config, {}))
    assert reply_of(sequence) == expected != without


@pytest.mark.parametrize("temperature", [0, 1])
def test_one_score_that_is_not_a_number_is_refused(temperature, tiny):
    logits = torch.zeros(260).index_fill(0, torch.tensor(77), torch.nan)
    with pytest.raises(PagemoeError, match="not finite"):
        Sampler(*stock(tiny), SamplingParams(temperature=temperature, top_p=0.9), [1]).choose(logits)


def test_a_generation_config_that_transformers_refuses_is_named(tiny, open_service):
    service = open_service(tiny)
    service.model.generation_config.repetition_penalty = -1.0
    with pytest.raises(PagemoeError, match=r"generation config cannot be followed.*penalty"):
        service.scheduler.finish(submit(service, [1], 2))


@pytest.mark.stand_in
def test_a_batch_is_sampled_on_the_device_with_one_wait(tiny):
    model, tokenizer = pagemoe.build_paged(tiny, "cuda"), stock(tiny)[1]
    usual, logits = {"temperature": 0.7, "top_p": 0.9}, torch.randn(6, 260).cuda()
    kinds = [*[usual] * 4, {"temperature": 0}, usual | {"frequency_penalty": 0.5, "logit_bias": {3: 1.0}}]
    together, alone = (
        [Sampler(model, tokenizer, SamplingParams(seed=n, **kind), [1]) for n, kind in enumerate(kinds)] for _ in "12"
    )
    for _ in range(2):
        with stand_in.counting() as counts:
            draw_ahead(dict(zip(together, logits, strict=True)))
            found = [sampler.choose(row) for sampler, row in zip(together, logits, strict=True)]
        assert counts.syncs.total() == 1
        assert found == [sampler.choose(row) for sampler, row in zip(alone, logits, strict=True)]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_prompt_is_not_scored_from_logits_that_are_not_finite(value):
    with pytest.raises(PagemoeError, match="not finite"):
        scores_of(torch.tensor([[0.0, 1.0], [value, 1.0]]), [0, 1], 1)
    assert scores_of(torch.tensor([[0.0, -torch.inf]]), [1], 0)[0].logprob == -9999
