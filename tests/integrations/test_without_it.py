"""Without `paged_trainer`, other libraries either treat a paged model rightly or are told what to use."""

import warnings

import peft
import pytest
import torch
from trainers_support import logged, trained, trainer_for
from training_support import build, logits_of, train

import pagemoe
from pagemoe.pager.errors import PagemoeError
from support import assert_same_bits, assert_within, load_stock, snapshot, token_batch

ATTENTION = {"r": 2, "target_modules": ["q_proj", "v_proj"]}


def with_paged_adamw(model):
    return {"optimizers": (pagemoe.PagedAdamW(model, lr=3e-3, eps=1e-4, weight_decay=0.0), None)}


def test_a_plain_trainer_with_a_paged_optimiser_trains_and_saves(tiny, tmp_path):
    settings = {"paged": False, "max_grad_norm": 0, "weight_decay": 0, "save_strategy": "steps", "save_steps": 2}
    stock, model = trained("plain", load_stock(tiny), tiny, tmp_path / "stock", **settings), build(tiny, resident=3)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*paged_trainer")
        plain = trained("plain", model, tiny, tmp_path / "run", given=with_paged_adamw(model), **settings)
    assert_within(logged(plain, "loss"), logged(stock, "loss"), 1e-4)
    plain.save_model()
    plain.save_model()
    for folder in (tmp_path / "run", tmp_path / "run" / "checkpoint-3"):
        assert_within(logits_of(load_stock(folder)), logits_of(stock.model), 1e-3)
    with pytest.raises(PagemoeError, match=r"cannot restore .*paged_trainer\(Trainer\)"):
        plain.train(resume_from_checkpoint=True)


def test_a_plain_trainer_is_told_what_it_would_leave_out(tiny, tmp_path):
    with pytest.warns(UserWarning, match=r"clips only the trunk.*paged_trainer\(Trainer\)"):
        trained("plain", model := build(tiny), tiny, tmp_path, paged=False, given=with_paged_adamw(model), max_steps=1)
    with pytest.raises(PagemoeError, match=r"cannot see paged experts.*paged_trainer"):
        trained("plain", build(tiny), tiny, tmp_path, paged=False)


@pytest.mark.parametrize("kind", ["dpo", "kto", "grpo"])
def test_an_unpaged_reference_is_announced_and_a_wrong_one_refused(tiny, tmp_path, kind):
    with pytest.warns(UserWarning, match="whole, unpaged, as its reference; use pagemoe.paged_trainer"):
        trainer_for(kind, build(tiny), tiny, tmp_path, paged=False)
    train(build(tiny, "lora"), 1).save(tmp_path / "sft")
    with pytest.raises(PagemoeError, match="without what this model has learnt"):
        trainer_for(kind, pagemoe.build_paged(tmp_path / "sft", trainable="lora"), tiny, tmp_path, paged=False)


def test_under_peft_only_adapters_train_and_the_saved_ones_hold_it_all(tiny, tmp_path):
    base = build(tiny, resident=3)
    before = snapshot(base)
    model = peft.get_peft_model(base, peft.LoraConfig(**ATTENTION))
    optimizer, start = pagemoe.PagedAdamW(model.train(), lr=0.03), logits_of(model)
    for seed in range(3):
        model(**token_batch(seed)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path)
    assert (logits_of(model) - start).abs().max() > 0.01
    assert_within(logits_of(peft.PeftModel.from_pretrained(load_stock(tiny), tmp_path)), logits_of(model), 1e-5)
    assert_same_bits(snapshot(model.unload()), before)


def test_trl_with_a_peft_config_matches_the_stock_model(tiny, tmp_path):
    def run(model, paged):
        torch.manual_seed(0)
        given = {"peft_config": peft.LoraConfig(**ATTENTION)}
        return trained("dpo", model, tiny, tmp_path / str(paged), paged=paged, given=given, save_strategy="epoch")

    paged, stock = run(build(tiny), True), run(load_stock(tiny), False)
    for name in ("loss", "grad_norm"):
        assert_within(logged(paged, name), logged(stock, name), 1e-5)
    assert_within(logits_of(build(tmp_path / "True" / "checkpoint-3", None)), logits_of(stock.model), 1e-4)


@pytest.mark.parametrize(
    "targets", [{"target_modules": ["q_proj", "gate_proj", "up_proj"]}, {"target_parameters": ["experts.down_proj"]}]
)
def test_peft_is_refused_the_experts(tiny, tmp_path, targets):
    with pytest.raises(PagemoeError, match='trainable="lora"'):
        peft.get_peft_model(build(tiny), peft.LoraConfig(r=2, **targets))
    peft.get_peft_model(load_stock(tiny), peft.LoraConfig(r=2, **targets)).save_pretrained(tmp_path)
    with pytest.raises(PagemoeError, match=r"build_paged\(adapter="):
        peft.PeftModel.from_pretrained(build(tiny), tmp_path)
    with pytest.raises(PagemoeError, match=r"build_paged\(adapter="):
        build(tiny).load_adapter(str(tmp_path))
