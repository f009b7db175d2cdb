"""Training from Python where the paged model is not the outermost module, or the loss is not the model's own."""

import json
import shutil
from pathlib import Path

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


def test_a_run_that_holds_a_whole_wrapper_resumes(tmp_path):
    """The fixture has the first step. Its `expected` has the weights that its writer reached after the second."""
    run = shutil.copytree(WRAPPED_BY_RELEASE / "run", tmp_path / "run")
    wrapper = Wrapper(build(WRAPPED_BY_RELEASE.with_name("run-v1") / "source", trainable="lora", lora=SMALL))
    trained(wrapper, 1, 1, run).save(run)
    adapters = {name: tensor for name, tensor in snapshot(wrapper).items() if "lora" in name}
    assert_within(adapters, load_file(WRAPPED_BY_RELEASE / "expected.safetensors"), 1e-5)
