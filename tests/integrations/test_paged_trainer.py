"""`paged_trainer`: the trainers of transformers and TRL give a paged model what they give the stock one."""

import math
import runpy
import signal
from pathlib import Path

import pytest
import torch
import transformers
import trl
from trainers_support import killed_while_saving, logged, rows_for, trained, trainer_for
from training_support import build, cli, in_child, logits_of, train

import pagemoe
from pagemoe.decode.cpu.runner import FusedDecoding
from pagemoe.experts.module import ExpertsModule
from pagemoe.models.tiled_loss import Tiles
from pagemoe.pager.errors import PagemoeError
from pagemoe.training.optimizer import PagedOptimizer
from support import EXPERTS, assert_same_bits, assert_within, load_stock, save_stock, snapshot

SLOTS = 3
ALIGNED = {"intermediate_size": 24, "moe_intermediate_size": 24}  # as the stock reference's grouped products need


@pytest.fixture
def never_whole(monkeypatch):
    """Until it is undone, copying the pages or their optimiser state into RAM fails the test."""

    def refuse(*_, **__):
        pytest.fail("every expert was copied into RAM")

    own = ExpertsModule._save_to_state_dict
    monkeypatch.setattr(PagedOptimizer, "state_dict", refuse)
    monkeypatch.setattr(
        ExpertsModule, "_save_to_state_dict", lambda self, *a: refuse() if self.pages_in_state_dict else own(self, *a)
    )
    return monkeypatch


def assert_same_logs(found, expected, *names):
    for name in ("loss", "grad_norm", *names):
        assert len(logged(expected, name)) >= 1
        torch.testing.assert_close(logged(found, name), logged(expected, name), rtol=2e-4, atol=2e-6)


@pytest.mark.parametrize(
    ("kind", "family", "settings"),
    [
        ("plain", "qwen3_moe", {}),
        ("plain", "granitemoe", {"optim": "adamw_torch", "warmup_steps": 2}),
        ("sft", "qwen3_moe", {}),
        ("sft", "gpt_oss", {}),
        ("sft", "deepseek_v3", {}),
        ("dpo", "qwen3_moe", {}),
        ("dpo", "qwen3_next", {}),
        ("dpo", "qwen3_moe", {"precompute_ref_log_probs": True}),
        ("dpo", "qwen3_moe", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        ("kto", "qwen3_moe", {}),
        ("grpo", "qwen3_moe", {}),
    ],
)
def test_losses_norms_and_weights_are_the_stock_models(tmp_path, never_whole, kind, family, settings):
    source = save_stock(tmp_path / "model", family, **ALIGNED)
    stock = trained(kind, load_stock(source), source, tmp_path / "stock", paged=False, **settings)
    model = pagemoe.build_paged(source, "cpu", resident=SLOTS)
    paged = trained(kind, model, source, tmp_path / "paged", **settings | {"save_strategy": "steps", "save_steps": 2})

    assert_same_logs(paged, stock)
    assert logged(stock, "grad_norm").min() > stock.args.max_grad_norm  # so every step clipped
    assert all(len(pool.slots) < 2 * EXPERTS for pool in (model.pager.cache.weights, model.pager.cache.reference))
    assert model.pager.stats().peak_resident <= SLOTS
    never_whole.undo()
    assert_within(model.state_dict(), stock.model.state_dict(), 2e-5)


def test_a_large_vocabulary_is_scored_in_tiles_with_trls_statistics(tmp_path, monkeypatch):
    source, tiled = save_stock(tmp_path / "model", "granitemoe", **ALIGNED), []
    monkeypatch.setattr("pagemoe.integrations.log_probs._CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(Tiles, "parts", lambda self, own=Tiles.parts: tiled.append(1) or own(self))
    settings = {"max_steps": 2, "temperature": 0.7, "entropy_coef": 0.1}
    stock = trained("grpo", load_stock(source), source, tmp_path / "stock", paged=False, **settings)
    assert_same_logs(trained("grpo", build(source), source, tmp_path / "paged", **settings), stock, "entropy", "kl")
    assert tiled


@pytest.mark.parametrize(("kind", "method"), [("sft", "all"), ("dpo", "all"), ("dpo", "lora")])
def test_a_killed_job_resumes_to_the_same_weights(tiny, tmp_path, never_whole, kind, method):
    source, settings = tiny, {"max_steps": 5, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    if method == "lora":  # so the reference has adapters to keep
        train(build(tiny, "lora"), 2).save(source := tmp_path / "sft")
    unbroken = trained(kind, pagemoe.build_paged(source, "cpu", trainable=method), tiny, tmp_path / "a", **settings)
    assert in_child(killed_while_saving, kind, method, source, tmp_path / "b", settings) == -signal.SIGKILL
    assert {path.name for path in (tmp_path / "b").glob("checkpoint-*")} == {"checkpoint-2", "checkpoint-3"}

    # Built from the checkpoint, its starting weights are not the reference's.
    model = pagemoe.build_paged(tmp_path / "b" / "checkpoint-2", "cpu", trainable=method, resident=SLOTS)
    resumed = trained(kind, model, tiny, tmp_path / "b", resume=True, **settings)
    assert_same_bits(logged(resumed, "loss"), logged(unbroken, "loss"))
    never_whole.undo()
    assert_same_bits(snapshot(model), snapshot(unbroken.model))


@pytest.mark.parametrize("quant", [None, "int4"])
def test_dpo_from_a_lora_run_compares_with_that_run(tmp_path, quant):
    base = pagemoe.create(tmp_path / "base", overrides={"num_hidden_layers": 1}, quant=quant)
    sft = trained("sft", build(base, "lora"), base, tmp_path / "sft", learning_rate=0.03, max_grad_norm=0)
    sft.save_model()
    model = pagemoe.build_paged(tmp_path / "sft", "cpu", trainable="lora", resident=SLOTS)
    start = logits_of(model)
    assert_same_bits(start, logits_of(sft.model))
    assert (start - logits_of(build(base, None))).abs().max() > 0.01

    dpo = trained("dpo", model, base, tmp_path / "dpo", router_aux_loss_coef=0.0)
    losses = logged(dpo, "loss")
    assert losses[0].item() == pytest.approx(math.log(2), abs=1e-6) and (losses[1:] - math.log(2)).abs().min() > 1e-5
    assert_within(dpo.ref_model(input_ids=torch.arange(0, 250, 10)[None]).logits, start, 1e-4)
    cache = model.pager.cache
    assert cache.reference.slot_bytes == cache.adapters.slot_bytes  # the base experts have no second copy


@pytest.mark.parametrize("kind", ["kto", "grpo"])
def test_quantised_experts_train_and_rollouts_are_fast(tmp_path, monkeypatch, kind):
    base, batches = pagemoe.create(tmp_path / "base", overrides={"num_hidden_layers": 1}, quant="int8"), []
    step = FusedDecoding.forward
    monkeypatch.setattr(FusedDecoding, "forward", lambda *a, **k: batches.append(found := step(*a, **k)) or found)
    model = build(base, "lora", resident=SLOTS)
    before = logits_of(model)
    trained(kind, model, base, tmp_path / "run", max_steps=1)
    assert not torch.equal(logits_of(model), before)
    assert kind != "grpo" or sum(found is not None and len(found.logits) == 8 for found in batches) >= 4


def test_a_saved_model_opens_in_every_command_and_replaces_only_a_trainers_save(tiny, tmp_path):
    trainer = trained("sft", str(tiny), tiny, run := tmp_path / "run", model_init_kwargs={"resident": SLOTS})
    assert trainer.model.pager.stats().slots == SLOTS
    trainer.save_model()
    trainer.save_model()
    assert cli("verify", run).status == cli("export", run, "--out", tmp_path / "merged").status == 0
    assert_within(logits_of(load_stock(tmp_path / "merged")), logits_of(trainer.model), 1e-5)
    with pytest.raises(PagemoeError, match="holds another model"):
        trainer.save_model(str(tmp_path / "merged"))
    with pytest.raises(PagemoeError, match="give it to build_paged"):
        trainer.train(resume_from_checkpoint=str(run))


def test_evaluation_and_the_best_model_are_the_stock_ones(tiny, tmp_path):
    settings = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    settings |= {"given": {"eval_dataset": rows_for("sft").select(range(5))}}
    stock = trained("sft", load_stock(tiny), tiny, tmp_path / "stock", paged=False, **settings)
    paged = trained("sft", build(tiny), tiny, tmp_path / "paged", **settings)
    assert_same_logs(paged, stock, "eval_loss", "eval_entropy", "eval_mean_token_accuracy")
    assert paged.state.best_model_checkpoint.endswith("checkpoint-1")
    assert_within(logits_of(paged.model), logits_of(load_stock(stock.state.best_model_checkpoint)), 1e-4)


def test_adafactor_steps_as_transformers_does(tiny, tmp_path):
    """One step, since transformers' keeps one scale for all of a layer's experts."""
    settings = {"optim": "adafactor", "max_steps": 1}
    stock = trained("plain", load_stock(tiny), tiny, tmp_path / "stock", paged=False, **settings).model.state_dict()
    paged = trained("plain", build(tiny), tiny, tmp_path / "paged", **settings).model.state_dict()
    trunk = [name for name in stock if ".experts." not in name]
    assert_within({name: paged[name] for name in trunk}, {name: stock[name] for name in trunk}, 1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optim": "sgd"}, "no paged form"),
        ({"optim_args": "rank=2"}, "optim_args takes"),
        ({"optim_args": "step_in_backward=true"}, "gradient_accumulation_steps must be 1"),
        ({"torch_compile": True}, "cannot train with torch_compile"),
        ({"given": {"optimizer_cls_and_kwargs": (torch.optim.AdamW, {})}}, "AdamW cannot see paged experts"),
    ],
)
def test_what_cannot_be_paged_is_refused(tiny, tmp_path, settings, message):
    with pytest.raises(PagemoeError, match=message):
        trained("plain", build(tiny), tiny, tmp_path, **settings)


def test_it_takes_a_trainers_class_and_a_paged_model(tiny, tmp_path):
    cls = pagemoe.paged_trainer(trl.DPOTrainer)
    assert issubclass(cls, trl.DPOTrainer) and pagemoe.paged_trainer(cls) is cls
    with pytest.raises(PagemoeError, match="takes the class"):
        pagemoe.paged_trainer(transformers.TrainingArguments)
    with pytest.raises(PagemoeError, match="needs a paged model"):
        trainer_for("plain", load_stock(tiny), tiny, tmp_path)


def test_the_grpo_example_runs_and_rewards_the_format(talker, tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "grpo.py"))
    replies = [[{"content": text}] for text in ("[7]", " [8]", "7")]
    assert example["only_the_answer"](replies, ["[7]"] * 3) == [1, 0.5, 0]
    example["main"]([str(talker), str(tmp_path / "run"), "--steps", "1"], standalone_mode=False)
    assert cli("generate", tmp_path / "run", "--prompt", "Hi", "--max-new-tokens", 2).status == 0
