"""Sharing a pass, reusing a prefix or losing a cache changes no reply."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from quant_support import calls_to, save_wide
from serving_support import drain, random_prompt, reply_of, stock, stock_tokens, submit
from training_support import cli, text_file, train_words

import pagemoe
from pagemoe.checkpoint import internals
from pagemoe.decode.cpu import runner as fused
from pagemoe.pager.errors import PagemoeError, PlanError
from pagemoe.serving import model_runner as passes
from pagemoe.serving import prefix_cache as prefixes
from pagemoe.serving.model_runner import ModelRunner, Segment
from pagemoe.serving.scheduler import Busy
from pagemoe.serving.sequence import End
from support import FAMILIES, assert_same_bits, assert_within, save_stock

UNCUT = ("gpt_oss", "nemotron_h", "qwen3_next", "sliding")  # sliding windows and recurrent states


@pytest.fixture(scope="module", params=[*passes.FAMILIES, "sliding"])
def family(request, tmp_path_factory):
    name, changes = ("mixtral", {"sliding_window": 5}) if request.param == "sliding" else (request.param, {})
    assert name in FAMILIES
    return request.param, save_stock(tmp_path_factory.mktemp(name), name, **changes)


@pytest.mark.families
def test_a_shared_pass_gives_each_sequence_its_stock_logits(family, open_service):
    _, folder = family
    runner, texts = ModelRunner(open_service(folder).model), [random_prompt(24, seed) for seed in range(3)]
    assert runner.shared
    with torch.inference_mode():
        expected = stock(folder)[0](torch.tensor(texts), use_cache=False).logits
        segments = [Segment([], 0, None) for _ in texts]
        for counts in ((9, 1, 0), (1, 7, 3), (1, 1, 1), (0, 2, 0), (10, 1, 11), (1, 0, 0), (1, 1, 1)):
            rows = [row for row, count in enumerate(counts) if count]
            for row in rows:
                start = segments[row].start + len(segments[row].tokens)
                segments[row] = Segment(texts[row][start : start + counts[row]], start, segments[row].cache)
            ends = [segments[row].start + counts[row] - 1 for row in rows]
            assert_within(runner.run([segments[row] for row in rows]), expected[rows, ends], 2e-5)


@pytest.mark.families
def test_jobs_join_leave_and_reuse_without_changing_their_replies(family, open_service):
    name, folder = family
    service, jobs = open_service(folder), []
    service.scheduler.limits = replace(service.scheduler.limits, pass_tokens=12)
    for seed, (length, count) in enumerate([(20, 6), (3, 9), (14, 2)]):
        jobs.append(submit(service, random_prompt(length, seed), count))
        service.scheduler.step()
    drain(service)
    first = jobs[0].tokens
    follow_ups = [[*first, 7, 8], [*first[:20], (first[20] + 1) % 256, 9], [*first[:10], (first[10] + 1) % 256]]
    jobs += [submit(service, prompt, 4) for prompt in follow_ups]
    drain(service)
    for job in jobs:
        assert reply_of(job) == stock_tokens(folder, job.tokens[: job.prompt_length], job.generated)
    assert [job.reused for job in jobs[3:]] == [len(first) - 1, 20, 0 if name in UNCUT else 10]
    assert service.scheduler.totals["pass_sequences"] > 1.5 * service.scheduler.totals["passes"]


@pytest.mark.parametrize("reason", ["family", "rope"])
def test_sequences_that_cannot_share_a_pass_take_turns(reason, tmp_path, open_service):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    options = {"family": "phimoe", "num_local_experts": 8} if reason == "family" else {"rope_parameters": rope}
    service = open_service(save_stock(tmp_path, **options))
    jobs = [submit(service, random_prompt(5 + seed, seed), 5) for seed in range(2)]
    service.scheduler.step()
    assert [job.generated for job in jobs] == [1, 1]
    drain(service)
    assert [reply_of(job) for job in jobs] == [stock_tokens(tmp_path, random_prompt(5 + s, s), 5) for s in range(2)]
    assert service.scheduler.totals["pass_sequences"] == service.scheduler.totals["passes"]


@pytest.mark.parametrize("kind", ["store", "run"])
def test_a_store_and_a_run_reply_as_they_generate(kind, wide, tmp_path, open_service):
    source = tmp_path / kind
    if kind == "store":
        assert cli("build", wide, "--out", source, "--quant", "int4", "--json").json
    else:
        assert cli(*train_words(wide, text_file(tmp_path), source, "--trainable", "lora", "--steps", 2)).json
    service, prompts = open_service(source), [random_prompt(4 + seed, seed) for seed in range(3)]
    jobs = [submit(service, prompt, 6) for prompt in prompts]
    drain(service)
    model = pagemoe.build_paged(source, "cpu")
    expected = [model.generate(torch.tensor([p]), max_new_tokens=6, do_sample=False)[0].tolist() for p in prompts]
    assert [job.tokens for job in jobs] == expected != [p + stock_tokens(wide, p, 6) for p in prompts]


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_prompts_that_arrive_together_compute_a_long_shared_start_once(name, tmp_path, open_service):
    service, start = open_service(save_stock(tmp_path, name), max_context=512), random_prompt(40, 0)
    prompts = [start, start, [*start, 1, 2], [*start[:20], *random_prompt(30, 1)]]
    jobs = [submit(service, prompt, 3) for prompt in prompts]
    service.scheduler.step()
    assert [job.generated for job in jobs] == ([1, 1, 1, 1] if name in UNCUT else [1, 0, 0, 1])
    drain(service)
    assert [job.reused for job in jobs] == ([0, 0, 0, 0] if name in UNCUT else [0, 39, 40, 0])
    assert [reply_of(job) for job in jobs] == [stock_tokens(tmp_path, prompt, 3) for prompt in prompts]


def test_a_batch_reads_an_expert_once_for_all_its_sequences(tiny, open_service):
    read = []
    for batch in (1, 8):
        service = open_service(tiny, max_batch=batch, resident=1)
        for seed in range(8):
            submit(service, random_prompt(4, seed), 8)
        drain(service)
        read.append(service.model.pager.stats().misses)
    assert read[1] < 0.6 * read[0]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_wide(tmp_path_factory.mktemp("wide"), "qwen3_moe")


def test_only_passes_with_a_prompt_leave_the_fused_kernel(wide, open_service):
    service = open_service(wide)
    with calls_to(type(service.model.model), "forward") as unfused:
        long = submit(service, random_prompt(6, 0), 14)
        for _ in range(4):
            service.scheduler.step()
        short = submit(service, [*long.tokens[:8], 1, 2], 4)
        drain(service)
    assert (len(unfused), short.reused) == (2, 8)
    for job in (long, short):
        assert reply_of(job) == stock_tokens(wide, job.tokens[: job.prompt_length], job.generated)


@pytest.mark.parametrize("resident", [1, 5, "100%"])
def test_a_fused_batch_gives_each_sequence_the_bits_that_it_gets_alone(resident, wide, open_service, monkeypatch):
    model = open_service(wide, dtype="bfloat16", resident=resident).model
    runner, texts, steps = ModelRunner(model), [random_prompt(20, seed) for seed in range(4)], 12
    monkeypatch.setattr(fused, "BATCH_SPARE_POSITIONS", 5)

    def decode(rows):
        prompts = [Segment(texts[row][: row + 2], 0, None) for row in rows]
        for prompt in prompts:
            runner.run([prompt])
        places = [(row, len(prompt.tokens), prompt.cache) for row, prompt in zip(rows, prompts, strict=True)]
        before = model.pager.stats()
        logits = [runner.run([Segment([texts[r][n + i]], n + i, c) for r, n, c in places]) for i in range(steps)]
        after = model.pager.stats()
        return torch.stack(logits, dim=1), after.hits + after.misses - before.hits - before.misses

    with torch.inference_mode():
        (together, uses), alone = decode(range(4)), [decode([row]) for row in range(4)]
    assert_same_bits(together, torch.cat([logits for logits, _ in alone]))
    assert uses < 0.8 * sum(count for _, count in alone)


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.3, "top_k": 0, "top_p": 0.7}, {"top_k": 9, "temperature": 1.0, "min_p": 0.3}]
)
def test_a_seed_gives_the_sample_of_generate_in_any_batch(options, tiny, open_service):
    service, prompt = open_service(tiny), random_prompt(5, 0)
    options = {"temperature": 0.8, "repetition_penalty": 1.3} | options
    jobs = [submit(service, prompt, 12, seed=seed, **options) for seed in (1, 2, 1)]
    drain(service)
    replies = [reply_of(job) for job in jobs]
    assert replies == [stock_tokens(tiny, prompt, 12, seed=seed, **options) for seed in (1, 2, 1)]
    assert replies[0] != replies[1]


def test_penalties_and_biases_follow_openais_formula(tiny, open_service):
    service, prompt, bias, reply = open_service(tiny), [5, 6, 5], {5: 4.0, 6: 3.0}, []
    job = submit(service, prompt, 16, logit_bias=bias, presence_penalty=0.7, frequency_penalty=0.4)
    drain(service)
    for _ in range(16):
        logits = stock(tiny)[0](torch.tensor([prompt + reply])).logits[0, -1].tolist()
        scores = [x + bias.get(t, 0) - 0.4 * reply.count(t) - 0.7 * (t in reply) for t, x in enumerate(logits)]
        reply.append(scores.index(max(scores)))
    assert reply_of(job) == reply and 1 < reply.count(5) < 16


def cache_bytes(service):
    """What the caches really hold on to."""
    holders = [*service.scheduler.jobs, *service.scheduler._prefixes.kept]
    layers = [layer for holder in holders if holder.cache is not None for layer in holder.cache.layers]
    storages = [tensor.untyped_storage() for layer in layers for tensor in (layer.keys, layer.values)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def test_a_full_cache_makes_jobs_wait_or_step_back_and_stays_in_the_plan(tiny, open_service):
    service = open_service(tiny, max_context=48, cache_tokens=64)
    planner = service.model.pager.planner
    plan, per_token = planner.plan, planner.trunk.cache_per_token
    jobs, peak = [submit(service, random_prompt(10, seed), 30, logit_bias={256: -100}) for seed in range(6)], 0
    while service.scheduler.jobs:
        service.scheduler.step()
        peak = max(peak, cache_bytes(service))
    assert 48 * per_token < peak <= 64 * per_token and service.scheduler.totals["preemptions"]
    planned = 64 + 48 + 4 * fused.BATCH_SPARE_POSITIONS
    assert planner.plan is plan and {row.label: row.device for row in plan.rows}["KV cache"] == planned * per_token
    for seed, job in enumerate(jobs):
        assert reply_of(job) == stock_tokens(tiny, random_prompt(10, seed), 30, suppress_tokens=[256])


def test_a_recurrent_state_counts_against_the_cache(tmp_path, open_service):
    service = open_service(save_stock(tmp_path, "qwen3_next"))
    job = submit(service, [1, 2, 3], 4)
    service.scheduler.step()
    state, per_token = internals.recurrent_bytes(job.cache), service.model.pager.planner.trunk.cache_per_token
    assert state > 4 * per_token and service.scheduler.cache_tokens * per_token >= 2 * state  # the job, and its prompt


def test_a_cache_that_cannot_fit_is_refused_with_one_that_does(tiny, open_service):
    with pytest.raises(PlanError) as refusal:
        open_service(tiny, cache_tokens=10**6, device_memory="8MiB")
    assert open_service(tiny, device_memory="8MiB", **refusal.value.fix).scheduler.limits.cache_tokens == 128
    with pytest.raises(PagemoeError, match="cannot hold one --max-context"):
        open_service(tiny, cache_tokens=100)


def test_the_least_recently_used_prefix_goes_first(tiny, open_service, monkeypatch):
    monkeypatch.setattr(prefixes, "MOST_KEPT", 2)
    service, reused = open_service(tiny), []
    for first in (1, 2, 1, 3, 1, 2):
        job = submit(service, [first] * 6, 1)
        drain(service)
        reused.append(job.reused)
    assert reused == [0, 0, 5, 0, 5, 0]


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_next"])
def test_a_job_that_breaks_a_pass_fails_alone(name, tmp_path, open_service):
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
    unlucky._sampler.choose = mock.Mock(side_effect=RuntimeError("no token"))
    drain(service)
    assert [str(job.events[-1].error) for job in (bad, unlucky)] == ["the disk is unwell", "no token"]
    for seed, job in enumerate(good):
        assert reply_of(job) == stock_tokens(tmp_path, random_prompt(6, seed), 8, suppress_tokens=[259])


def test_cancelling_stops_a_pass_at_the_next_layer_and_keeps_the_earlier_cache(tiny, open_service):
    service, prompt = open_service(tiny), random_prompt(30, 0)
    submit(service, prompt[:10], 1)
    drain(service)
    job, reached = submit(service, prompt, 5), mock.Mock(return_value=None)
    layers = service.model.model.layers
    with layers[0].register_forward_pre_hook(lambda *_: job.cancel()), layers[1].register_forward_pre_hook(reached):
        drain(service)
    assert job.events == [End("cancelled")] and not reached.called
    again = submit(service, prompt, 5)
    drain(service)
    assert (again.reused, reply_of(again)) == (10, stock_tokens(tiny, prompt, 5))


def test_the_queue_has_a_limit_and_a_cancelled_job_frees_its_place(tiny, open_service):
    service = open_service(tiny, max_batch=1, max_queue=1)
    jobs = [submit(service, [seed], 2) for seed in range(2)]
    with pytest.raises(Busy):
        submit(service, [2], 2)
    jobs[1].cancel()
    jobs.append(submit(service, [2], 2))
    drain(service)
    assert [job.generated for job in jobs] == [2, 0, 2]
