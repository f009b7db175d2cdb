import io
import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.amp import GradScaler
from training_support import build, micro_batches, optimizer_state, train

import pagemoe
from pagemoe.pager.errors import PagemoeError
from support import assert_same_bits, assert_within, resident_copy, resident_state, snapshot, token_batch

PAIRS = {
    "adamw": (pagemoe.PagedAdamW, torch.optim.AdamW),
    "adafactor": (pagemoe.PagedAdafactor, torch.optim.Adafactor),
}


def steps_from_given_gradients(model, optimizer, steps=4):
    """The gradients are the same in every dtype."""
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.shape, generator=generator).bfloat16().to(parameter.dtype)
        optimizer.step()


def tensors_of(*shapes):
    torch.manual_seed(0)
    return nn.ParameterList(nn.Parameter(torch.randn(shape).bfloat16().float()) for shape in shapes)


def own_loop(model, optimizer, steps, scheduler=None):
    for step in steps:
        model.train()(**token_batch(step)).loss.backward()
        optimizer.step()
        model.zero_grad()
        if scheduler:
            scheduler.step()


@pytest.mark.parametrize("name", PAIRS)
def test_tensors_of_any_shape_and_of_several_blocks_match_torch(name):
    shapes = (), (5,), (3, 4, 5), (2100, 1001), (1_100_000,)
    # In fp32, torch's own norm of two million values is further off than the tolerance.
    models, eps = [tensors_of(*shapes), tensors_of(*shapes).double()], 1e-8 if name == "adamw" else (1e-7, 1e-3)
    paged = PAIRS[name][0](models[0], lr=0.01, weight_decay=0.1, eps=eps)
    stock = PAIRS[name][1](models[1].parameters(), lr=0.01, weight_decay=0.1, eps=eps)
    for model, optimizer in zip(models, (paged, stock), strict=True):
        steps_from_given_gradients(model, optimizer, 3)
    assert_within(snapshot(models[0]), snapshot(models[1].float()), 2e-6)


@pytest.mark.parametrize("name", PAIRS)
def test_master_weights_follow_fp32_training(name):
    narrow, wide = tensors_of((9,), (30, 7)).bfloat16(), tensors_of((9,), (30, 7))
    paged = PAIRS[name][0](narrow, lr=1e-3, weight_decay=0.1, master_weights=True)
    steps_from_given_gradients(narrow, paged)
    steps_from_given_gradients(wide, PAIRS[name][1](wide.parameters(), lr=1e-3, weight_decay=0.1))
    for parameter, expected in zip(narrow, wide, strict=True):
        assert_within(paged.state[parameter]["master"], expected.detach(), 1e-6)
        assert_same_bits(parameter.detach(), paged.state[parameter]["master"].bfloat16())


def test_bf16_moments_are_torchs_to_rounding_and_unbiased():
    model, reference = tensors_of((200, 50)), tensors_of((200, 50))
    paged = pagemoe.PagedAdamW(model, lr=1e-3, moment_dtype=torch.bfloat16)
    stock = torch.optim.AdamW(reference.parameters(), lr=1e-3)
    steps_from_given_gradients(model, paged)
    steps_from_given_gradients(reference, stock)
    found, expected = paged.state[model[0]]["exp_avg_sq"], stock.state[reference[0]]["exp_avg_sq"]
    assert found.dtype == torch.bfloat16
    errors = found.float() / expected - 1
    assert errors.abs().max() < 4 * 2**-7 and errors.mean().abs() < 2e-4
    assert_within(snapshot(model), snapshot(reference), 4e-3 * 2**-5)


@pytest.mark.parametrize(
    "settings",
    [{"moment_dtype": "bfloat16"}, {"master_weights": True}, {"optimizer": "adafactor", "master_weights": True}],
    ids=str,
)
def test_narrow_and_master_state_do_not_depend_on_resident(tiny_bf16, settings):
    few, every = (train(build(tiny_bf16, resident=resident), **settings) for resident in (1, "100%"))
    assert_same_bits(snapshot(few.model), snapshot(every.model))
    assert_same_bits(optimizer_state(few.optimizer), optimizer_state(every.optimizer))
    if "master_weights" in settings:
        weights = snapshot(few.model)["model.layers.1.block_sparse_moe.experts.down_proj"]
        masters = {key[1]: s["down_proj.master"] for key, s in optimizer_state(few.optimizer).items() if key[0] == 1}
        assert masters and all(torch.equal(weights[e], master.bfloat16()) for e, master in masters.items())


def test_a_thousand_small_updates_to_evicted_bf16_weights_add_up():
    experts = pagemoe.PagedExperts(num_experts=2, hidden_size=16, kind="linear", resident=1).bfloat16()
    experts.load_state_dict({"proj": torch.ones(2, 16, 16)})
    optimizer, ones = pagemoe.PagedAdamW(experts, lr=1e-4, weight_decay=0), torch.ones(1, 16, dtype=torch.bfloat16)
    experts(ones, torch.tensor([[0, 1]]), ones[:, :2]).sum().neg().backward()
    for _ in range(1000):
        optimizer.step()
    assert experts.pager.cache.weights.counters.bytes_written >= 1000 * 16 * 16 * 2
    moved = experts.state_dict()["proj"].float() - 1
    assert moved.mean((1, 2)).tolist() == pytest.approx([0.1, 0.1], abs=0.01)


@pytest.mark.parametrize(
    ("name", "schedule"),
    [
        ("adamw", lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=8)),
        ("adafactor", lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)),
    ],
)
def test_torch_schedulers_drive_trunk_and_experts(tiny, name, schedule):
    model, reference, options = build(tiny, resident=3), resident_copy(tiny), {"eps": 1e-4} if name == "adamw" else {}
    paged = PAIRS[name][0](model, lr=0.01, **options)
    stock = PAIRS[name][1](reference.parameters(), lr=0.01, **options)
    own_loop(model, paged, range(4), schedule(paged))
    own_loop(reference, stock, range(4), schedule(stock))
    assert_within(snapshot(model), resident_state(reference), 1e-5)


@pytest.mark.parametrize("name", PAIRS)
def test_a_state_dict_continues_training_in_another_model(tiny_bf16, name):
    model, other, file = build(tiny_bf16, resident=1), build(tiny_bf16, resident=5), io.BytesIO()
    optimizer, resumed = PAIRS[name][0](model, lr=0.01), PAIRS[name][0](other, lr=0.5)
    own_loop(model, optimizer, range(2))
    own_loop(other, resumed, [9])
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(torch.load(file, weights_only=True))
    own_loop(model, optimizer, range(2, 4))
    own_loop(other, resumed, range(2, 4))
    assert_same_bits(snapshot(other), snapshot(model))
    assert_same_bits(optimizer_state(resumed), optimizer_state(optimizer))


def test_another_optimisers_state_dict_is_refused_and_changes_nothing(tiny):
    adamw, adafactor = (train(build(tiny), 1, optimizer=name).optimizer for name in PAIRS)
    before = optimizer_state(adamw)
    with pytest.raises(PagemoeError, match="adafactor"):
        adamw.load_state_dict(adafactor.state_dict())
    assert_same_bits(optimizer_state(adamw), before)


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_step_changes_nothing(tiny_bf16, name, poison):
    settings = {"optimizer": name, "steps": 4, "warmup_steps": 2}
    trainer, unbroken = train(build(tiny_bf16, resident=2), 1, **settings), train(build(tiny_bf16), 2, **settings)
    trainer.backward(trainer(**token_batch()).loss * poison)
    assert trainer.step().skipped and trainer.steps == 1
    assert not trainer.train_step(micro_batches(1)).skipped
    assert_same_bits(snapshot(trainer.model), snapshot(unbroken.model))
    assert_same_bits(optimizer_state(trainer.optimizer), optimizer_state(unbroken.optimizer))


def test_one_experts_non_finite_gradient_stops_every_update():
    experts = pagemoe.PagedExperts(num_experts=3, hidden_size=4, kind="linear", resident=1)
    optimizer, before, hidden = pagemoe.PagedAdamW(experts, lr=0.1), snapshot(experts), torch.ones(3, 4)
    hidden[2, 0] = math.inf
    experts(hidden, torch.arange(3)[:, None], torch.ones(3, 1)).sum().backward()
    optimizer.step()
    assert not math.isfinite(optimizer.grad_norm)
    assert_same_bits(snapshot(experts), before)


def test_stepping_in_backward_stops_on_a_non_finite_gradient_and_cannot_be_saved(tiny, tmp_path):
    trainer = train(build(tiny), 1, 1, step_in_backward=True)
    trainer.save(tmp_path / "run")
    saved = snapshot(trainer.model)
    with pytest.raises(PagemoeError, match="not finite"):
        trainer.backward(trainer(**token_batch()).loss * math.nan)
    with pytest.raises(PagemoeError):
        trainer.save(tmp_path / "run")
    trainer.load(tmp_path / "run")
    assert_same_bits(snapshot(trainer.model), saved)
    result, unbroken = trainer.train_step(micro_batches(1, 1)), train(build(tiny), 1, 1, step_in_backward=True)
    assert result == unbroken.train_step(micro_batches(1, 1))
    assert trainer.save(tmp_path / "run") > 0


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_step_that_was_cut_short_cannot_be_saved(tiny, tmp_path, monkeypatch, in_backward):
    trainer = train(build(tiny), 1, 1, step_in_backward=in_backward)
    update, left = type(trainer.optimizer.rule).update, iter(range(3))

    def interrupted(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        update(*arguments)

    monkeypatch.setattr(type(trainer.optimizer.rule), "update", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trainer.train_step(micro_batches(1, 1))
    with pytest.raises(PagemoeError, match="middle of a step"):
        trainer.save(tmp_path / "run")


def smallest_device_budget(folder, settings):
    """Room for the trunk, a micro-batch and one slot in each pool."""
    plan = train(build(folder), 1, **settings).model.pager.cache.planner.plan
    fixed = sum(row.device for row in plan.rows if row.label in ("trunk", "activations"))
    return fixed + sum(pool.nbytes for pool in plan.pools.values())


@pytest.mark.parametrize(
    ("source", "settings"),
    [("tiny", {}), ("tiny_bf16", {"master_weights": True}), ("tiny_bf16", {"optimizer": "adafactor"})],
    ids=str,
)
def test_a_small_device_spills_the_trunks_gradients_and_state_with_the_same_bits(request, tmp_path, source, settings):
    folder = request.getfixturevalue(source)
    budget = smallest_device_budget(folder, settings)
    small, large = (
        train(build(folder, device_memory=budget, max_context=8), 2, **settings),
        train(build(folder), 3, **settings),
    )
    plan = small.model.pager.cache.planner.plan
    assert plan.spill_trunk_gradients and plan.spill_trunk_state
    assert not any(torch.is_tensor(value) for state in small.optimizer.state.values() for value in state.values())
    small.save(tmp_path / "run")
    small.close()
    resumed = train(build(folder, device_memory=budget, max_context=8), 0, **settings)
    resumed.load(tmp_path / "run")
    for trainer in (small, resumed):
        trainer.train_step(micro_batches(2))
        assert_same_bits(snapshot(trainer.model), snapshot(large.model))
        assert_same_bits(optimizer_state(trainer.optimizer), optimizer_state(large.optimizer))
    small.backward(small(**micro_batches(3)[0]).loss)
    assert all(parameter.grad is None for parameter in small.optimizer.trunk().values())


def test_the_trunks_state_gives_up_its_room_before_the_pass_that_needs_it(tiny):
    trainer = train(build(tiny, max_context=8), 1)
    planner, states = trainer.model.pager.cache.planner, trainer.optimizer.state.values()
    assert all(torch.is_tensor(state["exp_avg"]) for state in states)
    planner.budget = replace(planner.budget, device_memory=smallest_device_budget(tiny, {}))
    planner.invalidate()
    trainer(**micro_batches(1)[0])
    assert planner.plan.spill_trunk_state and not any(torch.is_tensor(state["exp_avg"]) for state in states)


@pytest.mark.parametrize("method", ["all", "experts", "lora"])
def test_a_plain_torch_optimiser_is_refused_before_it_steps(tiny, method):
    model = build(tiny, method).train()
    optimizer, before = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1), snapshot(model)
    model(**token_batch()).loss.backward()
    with pytest.raises(PagemoeError, match="PagedAdamW"):
        optimizer.step()
    assert_same_bits(snapshot(model), before)


def test_a_plain_optimiser_is_refused_when_a_closure_makes_the_gradients(tiny):
    model = build(tiny).train()
    with pytest.raises(PagemoeError, match="PagedAdamW"):
        torch.optim.SGD(model.parameters(), lr=1).step(lambda: model(**token_batch()).loss.backward())


def test_a_plain_optimiser_works_beside_a_paged_one_only_while_that_steps(tiny):
    model = build(tiny).train()
    paged, plain = pagemoe.PagedAdamW(model, lr=0.01, trunk_lr_factor=0), torch.optim.SGD(model.parameters(), lr=0.01)
    for optimizers in ((plain, paged), (plain, paged), (paged, plain), (paged, plain)):
        model.zero_grad()
        model(**token_batch()).loss.backward()
        for optimizer in optimizers:
            optimizer.step()
    with pytest.raises(PagemoeError, match="also step"):
        plain.step()


def test_a_gradient_scaler_is_refused_unless_it_is_off(tiny):
    model = build(tiny).train()
    optimizer, on, off = pagemoe.PagedAdamW(model, lr=0.01), GradScaler("cpu"), GradScaler("cpu", enabled=False)
    on.scale(model(**token_batch()).loss).backward()
    with pytest.raises(PagemoeError, match="GradScaler"):
        on.step(optimizer)
    off.step(optimizer)


def test_parameters_in_place_of_the_model_are_refused(tiny):
    with pytest.raises(PagemoeError, match="the model itself"):
        pagemoe.PagedAdamW(build(tiny).parameters(), lr=0.1)


def test_an_argument_of_the_wrong_kind_is_named_at_once(tiny):
    dense = nn.Linear(2, 2)
    mistakes = {
        "betas": lambda: pagemoe.PagedAdamW(dense, lr=1, betas=0.9),
        "eps": lambda: pagemoe.PagedAdafactor(dense, lr=1, eps=1e-8),
        "config": lambda: pagemoe.Trainer(dense, {"lr": 1}),
        "lora": lambda: pagemoe.build_paged(tiny, trainable="lora", lora={"rank": 4}),
        "experts": lambda: pagemoe.PagedMoE(dense, top_k=1),
    }
    for name, mistake in mistakes.items():
        with pytest.raises(PagemoeError, match=f"{name} must be a"):
            mistake()
