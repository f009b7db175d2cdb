"""Sharing a pass, reusing a prefix or losing a cache changes no reply."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from mixer_support import FORGETFUL
from quant_support import calls_to
from serving_support import drain, random_prompt, reply_of, stock_tokens, submit
from training_support import cli, text_file, train_words

import pagemoe
from pagemoe.checkpoint import cache_layers
from pagemoe.experts.layer import ExpertLayer
from pagemoe.pager.errors import PagemoeError, PlanError
from pagemoe.serving.scheduler import Busy, Scheduler
from pagemoe.serving.sequence import End
from support import save_stock


@pytest.mark.families
def test_sequences_join_leave_and_reuse_without_changing_their_replies(family, open_service):
    name, folder = family
    service, sequences = open_service(folder), []
    service.scheduler.limits = replace(service.scheduler.limits, pass_tokens=12)
    for seed, (length, count) in enumerate([(20, 6), (3, 9), (14, 2)]):
        sequences.append(submit(service, random_prompt(length, seed), count))
        service.scheduler.step()
    drain(service)
    first = sequences[0].tokens
    follow_ups = [[*first, 7, 8], [*first[:20], (first[20] + 1) % 256, 9], [*first[:10], (first[10] + 1) % 256]]
    sequences += [submit(service, prompt, 4) for prompt in follow_ups]
    drain(service)
    for sequence in sequences:
        assert reply_of(sequence) == stock_tokens(folder, sequence.tokens[: sequence.prompt_length], sequence.generated)
    assert [sequence.reused for sequence in sequences[3:]] == [len(first) - 1, 20, 0 if name in FORGETFUL else 10]
    assert service.scheduler.totals["pass_sequences"] > 1.5 * service.scheduler.totals["passes"]


def leak_between_sequences(model):
    """A look-alike whose block mixes tokens where no cache is to be seen."""
    block = model.model.layers[0].post_attention_layernorm
    block.forward = lambda hidden, forward=block.forward: forward(hidden + 1e-4 * hidden.cumsum(1))


@pytest.mark.parametrize("reason", ["leak", "rope"])
def test_sequences_that_cannot_share_a_pass_take_turns(reason, tmp_path, open_service):
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}} if reason == "rope" else {}
    service = open_service(save_stock(tmp_path, **rope), change=leak_between_sequences if reason == "leak" else None)
    sequences = [submit(service, random_prompt(5 + seed, seed), 5) for seed in range(2)]
    service.scheduler.step()
    assert [sequence.generated for sequence in sequences] == [1, 1]
    drain(service)
    assert [reply_of(sequence) for sequence in sequences] == [
        stock_tokens(tmp_path, random_prompt(5 + s, s), 5) for s in range(2)
    ]
    assert service.scheduler.totals["pass_sequences"] == service.scheduler.totals["passes"]


@pytest.mark.parametrize("kind", ["store", "run"])
def test_a_store_and_a_run_reply_as_they_generate(kind, wide, tmp_path, open_service):
    source = tmp_path / kind
    if kind == "store":
        assert cli("build", wide, "--out", source, "--quant", "int4", "--json").json
    else:
        assert cli(*train_words(wide, text_file(tmp_path), source, "--trainable", "lora", "--steps", 2)).json
    service, prompts = open_service(source), [random_prompt(4 + seed, seed) for seed in range(3)]
    sequences = [submit(service, prompt, 6) for prompt in prompts]
    drain(service)
    model = pagemoe.build_paged(source, "cpu")
    expected = [model.generate(torch.tensor([p]), max_new_tokens=6, do_sample=False)[0].tolist() for p in prompts]
    assert [sequence.tokens for sequence in sequences] == expected != [p + stock_tokens(wide, p, 6) for p in prompts]


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_prompts_that_arrive_together_compute_a_long_shared_start_once(name, tmp_path, open_service):
    service, start = open_service(save_stock(tmp_path, name), max_context=512), random_prompt(40, 0)
    prompts = [start, start, [*start, 1, 2], [*start[:20], *random_prompt(30, 1)]]
    sequences = [submit(service, prompt, 3) for prompt in prompts]
    service.scheduler.step()
    assert [sequence.generated for sequence in sequences] == ([1, 1, 0, 1] if name in FORGETFUL else [1, 0, 0, 1])
    drain(service)
    assert [sequence.reused for sequence in sequences] == ([0, 0, 40, 0] if name in FORGETFUL else [0, 39, 40, 0])
    assert [reply_of(sequence) for sequence in sequences] == [stock_tokens(tmp_path, prompt, 3) for prompt in prompts]


def test_a_batch_reads_an_expert_once_for_all_its_sequences(tiny, open_service):
    read = []
    for batch in (1, 8):
        service = open_service(tiny, max_batch=batch, resident=1)
        for seed in range(8):
            submit(service, random_prompt(4, seed), 8)
        drain(service)
        read.append(service.model.pager.stats().misses)
    assert read[1] < 0.6 * read[0]


def test_only_passes_with_a_prompt_leave_the_fused_kernel(wide, open_service):
    service = open_service(wide)
    with calls_to(ExpertLayer, "forward") as unfused:
        long = submit(service, random_prompt(6, 0), 14)
        for _ in range(4):
            service.scheduler.step()
        short = submit(service, [*long.tokens[:8], 1, 2], 4)
        drain(service)
    assert (len(unfused), short.reused) == (2 * len(service.model.pager.layers), 8)
    for sequence in (long, short):
        assert reply_of(sequence) == stock_tokens(wide, sequence.tokens[: sequence.prompt_length], sequence.generated)


def cache_bytes(service, spare_rows=True):
    """What the caches really hold on to."""
    holders = [*service.scheduler.sequences, *service.scheduler._prefixes.kept]
    layers = [layer for holder in holders if holder.cache is not None for layer in holder.cache.layers]
    tensors = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
    return sum({t.data_ptr(): t.untyped_storage().nbytes() if spare_rows else t.nbytes for t in tensors}.values())


def test_a_full_cache_makes_sequences_wait_or_step_back_and_stays_in_the_plan(tiny, open_service):
    service = open_service(tiny, max_context=48, cache_tokens=64)
    planner = service.model.pager.cache.planner
    plan, per_token = planner.plan, planner.trunk.cache_per_token
    sequences = [submit(service, random_prompt(10, seed), 30, logit_bias={256: -100}) for seed in range(6)]
    peak = held = 0
    while service.scheduler.sequences:
        service.scheduler.step()
        peak, held = max(peak, cache_bytes(service, spare_rows=False)), max(held, cache_bytes(service))
    assert 48 * per_token < peak <= 64 * per_token and service.scheduler.totals["preemptions"]
    planned = 64 + 48
    assert held <= plan.cache_bytes + planner.trunk.spare_bytes(plan.workload)
    assert planner.plan is plan and {row.label: row.device for row in plan.rows}["KV cache"] == planned * per_token
    for seed, sequence in enumerate(sequences):
        assert reply_of(sequence) == stock_tokens(tiny, random_prompt(10, seed), 30, suppress_tokens=[256])


def test_recurrent_states_and_their_snapshots_stay_in_the_plan(tmp_path, open_service):
    service, peak = open_service(save_stock(tmp_path, "qwen3_next"), max_context=16, max_batch=2), 0
    for seed in range(12):
        submit(service, random_prompt(3, seed), 3)
    while service.scheduler.sequences:
        service.scheduler.step()
        holders = [*service.scheduler.running, *service.scheduler._prefixes.kept]
        layers = [layer for holder in holders for layer in holder.cache.layers]
        layers += [layer for holder in holders for each in holder.snapshots.values() for layer in each.values()]
        peak = max(peak, sum(map(cache_layers.bytes_of, layers)))
    planner = service.model.pager.cache.planner
    assert 4 * planner.trunk.states[0].fixed < peak <= planner.plan.cache_bytes


def test_a_cache_that_cannot_fit_is_refused_with_one_that_does(tiny, open_service):
    with pytest.raises(PlanError) as refusal:
        open_service(tiny, cache_tokens=10**6, device_memory="8MiB")
    assert open_service(tiny, device_memory="8MiB", **refusal.value.fix).scheduler.limits.cache_tokens == 128
    with pytest.raises(PagemoeError, match="cannot hold one --max-context"):
        open_service(tiny, cache_tokens=100)


def test_the_least_recently_used_prefix_goes_first(tiny, open_service):
    service, reused = open_service(tiny), []
    service.scheduler = Scheduler(service.model, replace(service.scheduler.limits, prefixes=2))
    for first in (1, 2, 1, 3, 1, 2):
        sequence = submit(service, [first] * 6, 1)
        drain(service)
        reused.append(sequence.reused)
    assert reused == [0, 0, 5, 0, 5, 0]


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_next"])
def test_a_sequence_that_breaks_a_pass_fails_alone(name, tmp_path, open_service):
    service = open_service(save_stock(tmp_path, name))
    model, seen = service.model.model, []

    def fail_late(*_):
        if 259 in seen[-1]:
            raise OSError("the disk is unwell")

    model.embed_tokens.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model.layers[1].register_forward_pre_hook(fail_late)
    good = [submit(service, random_prompt(6, seed), 8, logit_bias={259: -100}) for seed in range(2)]
    service.scheduler.step()
    bad, unlucky = submit(service, [1, 259, 2], 8), submit(service, [3, 4], 8)
    unlucky.advance = mock.Mock(side_effect=RuntimeError("no token"))
    drain(service)
    assert [str(sequence.events[-1].error) for sequence in (bad, unlucky)] == ["the disk is unwell", "no token"]
    for seed, sequence in enumerate(good):
        assert reply_of(sequence) == stock_tokens(tmp_path, random_prompt(6, seed), 8, suppress_tokens=[259])


def test_cancelling_stops_a_pass_at_the_next_layer_and_keeps_the_earlier_cache(tiny, open_service):
    service, prompt = open_service(tiny), random_prompt(30, 0)
    submit(service, prompt[:10], 1)
    drain(service)
    sequence, reached = submit(service, prompt, 5), mock.Mock(return_value=None)
    layers = service.model.model.layers
    with (
        layers[0].register_forward_pre_hook(lambda *_: sequence.cancel()),
        layers[1].register_forward_pre_hook(reached),
    ):
        drain(service)
    assert sequence.events == [End("cancelled")] and not reached.called
    again = submit(service, prompt, 5)
    drain(service)
    assert (again.reused, reply_of(again)) == (10, stock_tokens(tiny, prompt, 5))


def test_the_queue_has_a_limit_and_a_cancelled_sequence_frees_its_place(tiny, open_service):
    service = open_service(tiny, max_batch=1, max_queue=1)
    sequences = [submit(service, [seed], 2) for seed in range(2)]
    with pytest.raises(Busy):
        submit(service, [2], 2)
    sequences[1].cancel()
    sequences.append(submit(service, [2], 2))
    drain(service)
    assert [sequence.generated for sequence in sequences] == [2, 0, 2]
