"""Training from Python where the paged model is not the outermost module, or the loss is not the model's own."""

import copy
import gc
import json
import shutil
import warnings
from collections import UserDict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import pagemoe
from support import assert_same_bits, assert_within, paged_gradients, snapshot, token_batch

WRAPPED_BY_RELEASE = Path(__file__).parents[1] / "fixtures" / "run-v1-wrapper"
SMALL = pagemoe.LoraConfig(rank=2)


class Wrapper(nn.Module):
    def __init__(self, model, head=False):
        super().__init__()
        self.head = nn.Linear(model.config.vocab_size, 1) if head else None
        self.inner = model

    def forward(self, **batch):
        output = self.inner(**batch)
        return output.loss + self.head(output.logits).square().mean() if self.head else output


def build(folder, **options):
    return pagemoe.build_paged(folder, "cpu", **{"resident": 3} | options).train()


def mixture():
    torch.manual_seed(0)
    experts = pagemoe.PagedExperts(num_experts=4, hidden_size=8, intermediate_size=6, resident=2)
    return pagemoe.PagedMoE(experts, top_k=2), torch.randn(12, 8)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("how", ["added", "in a backward of its own", "with create_graph"])
def test_a_penalty_over_the_parameters_leaves_the_experts_training(how):
    (plain, x), (penalised, _) = mixture(), mixture()
    optimizers = [pagemoe.PagedAdamW(moe, lr=0.1) for moe in (plain, penalised)]
    before = snapshot(plain.experts)
    plain(x).square().mean().backward()
    loss, penalty = penalised(x).square().mean(), 1e-3 * sum(p.square().sum() for p in penalised.parameters())
    for part in (loss, penalty) if how == "in a backward of its own" else (loss + penalty,):
        part.backward(create_graph=how == "with create_graph")
    for optimizer in optimizers:
        optimizer.step()
    assert_same_bits(snapshot(penalised.experts), snapshot(plain.experts))
    assert not torch.equal(snapshot(plain.experts)["down_proj"], before["down_proj"])


def replace_each(change):
    def apply(moe):
        for parameter in moe.parameters():
            parameter.grad = change(parameter.grad)

    return apply


@pytest.mark.parametrize(
    ("action", "clears"),
    [
        (lambda moe: moe.zero_grad(), True),
        (lambda moe: moe.zero_grad(set_to_none=False), True),
        (lambda moe: torch.optim.SGD(moe.parameters(), foreach=True).zero_grad(set_to_none=False), True),
        (lambda moe: [p.grad.data.zero_() for p in moe.parameters()], True),
        (replace_each(torch.zeros_like), True),
        (lambda moe: nn.utils.clip_grad_norm_(moe.parameters(), 1e-3), False),
        (lambda moe: nn.utils.clip_grad_value_(moe.parameters(), 1e-3), False),
        (lambda moe: [p.grad.add_(0.1 * p.detach()) for p in moe.parameters()], False),
        (replace_each(torch.clone), False),
        (replace_each(copy.deepcopy), False),
        (replace_each(lambda grad: torch.full(grad.shape, 0.1) + grad), False),
        (replace_each(lambda grad: torch.clamp(input=grad, min=-1)), False),
        (lambda moe: moe.double().float(), False),
    ],
)
def test_only_zeroing_clears_the_experts_gradients(action, clears):
    moe, x = mixture()
    moe(x).square().mean().backward()
    action(moe)
    assert [moe.pager.grad(0, expert) is None for expert in range(4)] == [clears] * 4


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("trainable", ["all", "lora"])
@pytest.mark.parametrize("around", [Wrapper, lambda model: nn.ModuleList([model.model, model.lm_head])])
def test_zero_grad_on_any_module_around_the_experts_clears_them(tiny, around, trainable, set_to_none):
    model, found = build(tiny, trainable=trainable), []
    wrapper = around(model)
    for _ in range(3):
        model(**token_batch()).loss.backward()
        found.append(paged_gradients(model))
        wrapper.zero_grad(set_to_none)
    assert any("experts" in name for name in found[0])
    assert_same_bits(found[2], found[0])
    assert all(model.pager.grad(0, expert) is None for expert in range(8))


def test_zero_grad_on_a_wrapper_clears_trunk_gradients_that_are_on_disk(tiny):
    model, norms = build(tiny), []
    wrapper = Wrapper(model)
    optimizer = pagemoe.PagedAdamW(wrapper, lr=0.0)
    for _ in range(3):
        loss = wrapper(**token_batch()).loss
        model.pager.cache.planner.plan.spill_trunk_gradients = True
        loss.backward()
        assert model.lm_head.weight.grad is None
        optimizer.step()
        norms.append(optimizer.grad_norm)
        wrapper.zero_grad()
    assert norms == [norms[0]] * 3


def test_a_new_optimiser_forgets_the_gradients_that_a_deleted_one_had_on_disk(tiny):
    model = build(tiny)
    optimizer, loss = pagemoe.PagedAdamW(model, lr=0.1), model(**token_batch()).loss
    model.pager.cache.planner.plan.spill_trunk_gradients = True
    loss.backward()
    del optimizer
    gc.collect()
    before = model.lm_head.weight.clone()
    pagemoe.PagedAdamW(model, lr=0.1).step()
    assert torch.equal(model.lm_head.weight, before)


def test_a_wrappers_parameters_and_gradients_can_be_reduced_and_saved(tiny, tmp_path):
    wrapper = Wrapper(build(tiny))
    wrapper(**token_batch()).loss.backward()
    for measure in (
        lambda module: sum(p.square().mean() for p in module.parameters()),
        lambda module: nn.utils.get_total_norm([p.grad for p in module.parameters()], torch.inf),
    ):
        assert measure(wrapper) == measure(wrapper.inner)
    torch.save(gradients := [p.grad for p in wrapper.parameters()], tmp_path / "gradients.pt")
    assert all(map(torch.equal, torch.load(tmp_path / "gradients.pt"), gradients))


def test_a_built_model_lists_only_the_stock_models_parameters(tiny):
    model = build(tiny)
    assert {name for name, _ in model.named_parameters()} <= model.state_dict().keys()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("from_logits", [False, True])
def test_two_passes_in_one_backward_count_as_two_micro_batches(tiny, order, from_logits):
    batches, settings = [token_batch(0, 2, 9), token_batch(1, 1, 5)], {"balance_coef": 0.5, "z_coef": 0.1}
    apart, together = (pagemoe.Trainer(build(tiny), pagemoe.TrainConfig(grad_accum=n, **settings)) for n in (2, 1))
    for batch in batches:
        apart.backward(apart(**batch).loss)
    total = 0
    for batch in batches[::order]:
        output, targets = together(**batch), batch["labels"][:, 1:].flatten()
        mean = nn.functional.cross_entropy(output.logits[:, :-1].flatten(0, 1), targets) if from_logits else output.loss
        total = total + mean * len(targets) / 20
    together.backward(total)
    expected = {name: gradient * 32 / 20 for name, gradient in paged_gradients(apart.model).items()}  # of 2 x 16 tokens
    assert_within(paged_gradients(together.model), expected, 1e-5)
    assert together.step().grad_norm == pytest.approx(apart.step().grad_norm, rel=1e-5)


def test_a_loss_is_weighted_by_its_own_pass_and_not_by_the_latest(tiny):
    trainers = [pagemoe.Trainer(build(tiny), pagemoe.TrainConfig(grad_accum=2, balance_coef=0.5)) for _ in range(2)]
    batches = [token_batch(0, 2, 9), token_batch(1, 1, 5)]
    for batch in batches:
        trainers[0].backward(2 * trainers[0](**batch).loss)
    for loss in [2 * trainers[1](**batch).loss for batch in batches]:
        trainers[1].backward(loss)
    assert_same_bits(*(paged_gradients(trainer.model) for trainer in trainers))


class Forwarding(Wrapper):
    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


class Positional(Wrapper):
    def forward(self, tokens, attention_mask, labels, *, box):
        return box(self.inner(tokens, attention_mask, labels=labels).loss)


class Distilling(Wrapper):
    def __init__(self, model, teacher):
        nn.Module.__init__(self)
        self.teacher, self.inner = teacher, model

    def forward(self, **batch):
        with torch.no_grad():
            self.teacher(batch["input_ids"])
        return self.inner(**batch)


def accumulated(module, loss_of):
    """The gradients of two unequal, padded micro-batches, whose forward passes both come first."""
    trainer = pagemoe.Trainer(module, pagemoe.TrainConfig(grad_accum=2, balance_coef=0.5))
    batches = [token_batch(0, 2, 9)["input_ids"], token_batch(1, 1, 3)["input_ids"]]
    for loss in [loss_of(trainer, ids, (torch.arange(ids.shape[1]) < 6).long().expand_as(ids)) for ids in batches]:
        trainer.backward(loss)
    return paged_gradients(getattr(module, "inner", module))


def by_keyword(trainer, ids, mask):
    return trainer(input_ids=ids, attention_mask=mask, labels=ids).loss


@pytest.mark.parametrize(
    ("around", "loss_of"),
    [
        (lambda model: model, lambda call, ids, mask: call(ids, mask, labels=ids).loss),
        (Forwarding, lambda call, ids, mask: call(ids, attention_mask=mask, labels=ids).loss),
        (Positional, lambda call, ids, mask: call(ids, mask, ids, box=lambda loss: (loss, None))[0]),
        (Positional, lambda call, ids, mask: call(ids, mask, ids, box=lambda loss: SimpleNamespace(own=loss)).own),
        (Positional, lambda call, ids, mask: call(ids, mask, ids, box=lambda loss: UserDict(loss=loss))["loss"]),
    ],
)
def test_how_arguments_and_outputs_are_passed_changes_no_gradient(tiny, around, loss_of):
    assert_same_bits(accumulated(around(build(tiny)), loss_of), accumulated(build(tiny), by_keyword))


def test_a_frozen_teacher_adds_no_router_losses(tiny, tiny_bf16):
    distilling = Distilling(build(tiny), build(tiny_bf16, trainable=None))
    assert_same_bits(accumulated(distilling, by_keyword), accumulated(build(tiny), by_keyword))


def test_a_trainer_does_not_count_another_trainers_passes():
    found = []
    for through_a_trainer in (False, True):
        (generator, x), (critic, _) = mixture(), mixture()
        critic.register_forward_hook(lambda _, __, output: {"score": output})
        trainer, other = (pagemoe.Trainer(moe, pagemoe.TrainConfig(balance_coef=0.5)) for moe in (generator, critic))
        trainer.backward((other if through_a_trainer else critic)(trainer(x))["score"].square().mean())
        found.append(paged_gradients(generator))
    assert_same_bits(*found)


def trained(module, steps, first=0, run=None):
    trainer = pagemoe.Trainer(module, pagemoe.TrainConfig(lr=1e-2))
    if run:
        trainer.load(run)
    for step in range(first, first + steps):
        trainer.train_step([token_batch(step)])
    return trainer


@pytest.mark.parametrize("trainable", ["lora", "all"])
def test_a_wrapped_model_trains_and_saves_as_it_does_alone(tiny_bf16, tmp_path, trainable):
    models = [build(tiny_bf16, trainable=trainable) for _ in range(2)]
    for name, module in (("alone", models[0]), ("wrapped", Wrapper(models[1]))):
        trained(module, 2).save(tmp_path / name)
    alone, wrapped = (json.loads((tmp_path / name / "pagemoe-run.json").read_text()) for name in ("alone", "wrapped"))
    assert [record["size"] for record in wrapped["files"].values()] == [r["size"] for r in alone["files"].values()]
    assert_same_bits(snapshot(build(tmp_path / "wrapped", trainable=trainable)), snapshot(models[0]))


def test_a_wrappers_own_weights_are_resumed_and_the_run_is_still_a_source(tiny, tmp_path):
    def wrapped(source):
        torch.manual_seed(0)
        wrapper = Wrapper(build(source, trainable="lora"), head=True)
        wrapper.extra = pagemoe.PagedExperts(num_experts=2, hidden_size=4, kind="linear", resident=1)
        wrapper.inner = wrapper._modules.pop("inner")  # so that its pager is not the first
        return wrapper

    unbroken, first = wrapped(tiny), trained(wrapped(tiny), 2)
    trained(unbroken, 4)
    first.save(tmp_path / "run")
    first.close()
    with pytest.warns(UserWarning, match="module around this model"):
        resumed = wrapped(tmp_path / "run")
    assert_same_bits(snapshot(resumed.inner), snapshot(first.model.inner))
    trained(resumed, 2, 2, tmp_path / "run")
    assert_same_bits(snapshot(resumed), snapshot(unbroken))


def test_of_a_frozen_teacher_only_changes_are_saved(tiny, tiny_bf16, tmp_path):
    def distilling():
        return Distilling(build(tiny, trainable="lora"), build(tiny_bf16, trainable=None))

    first, resumed = trained(distilling(), 1), distilling()
    assert first.save(tmp_path / "run") == trained(build(tiny, trainable="lora"), 1).save(tmp_path / "alone")
    with warnings.catch_warnings(action="error"):
        assert_same_bits(snapshot(build(tmp_path / "run", trainable="lora")), snapshot(first.model.inner))
    first.model.teacher.model.norm.weight.mul_(2)
    first.save(tmp_path / "run")
    first.close()
    trained(resumed, 0, run=tmp_path / "run")
    assert_same_bits(snapshot(resumed), snapshot(first.model))


def test_a_run_that_holds_a_whole_wrapper_resumes(tmp_path):
    """The fixture has the first step. Its `expected` has the weights that its writer reached after the second."""
    run = shutil.copytree(WRAPPED_BY_RELEASE / "run", tmp_path / "run")
    wrapper = Wrapper(build(WRAPPED_BY_RELEASE.with_name("run-v1") / "source", trainable="lora", lora=SMALL))
    trained(wrapper, 1, 1, run).save(run)
    adapters = {name: tensor for name, tensor in snapshot(wrapper).items() if "lora" in name}
    assert_within(adapters, load_file(WRAPPED_BY_RELEASE / "expected.safetensors"), 1e-5)
