"""The fused optimiser kernels against torch's optimisers in float64."""

import functools

import pytest
import torch
from gpu_support import DEVICE, KERNEL_MARKS, kernels_in_use
from torch import nn

import pagemoe
from pagemoe.kernels import backends
from pagemoe.kernels.rounding import Operand
from pagemoe.pager.header import Spec
from pagemoe.pager.spill_file import SpillFile
from pagemoe.pager.stats import Counters
from pagemoe.training import fused
from pagemoe.training.change import Change
from support import assert_same_bits, assert_within

pytestmark = KERNEL_MARKS

OPTIMIZERS = {
    "adamw": (pagemoe.PagedAdamW, torch.optim.AdamW, {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}),
    "adafactor": (pagemoe.PagedAdafactor, torch.optim.Adafactor, {"lr": 0.05, "d": 1.0, "weight_decay": 0.1}),
}
each_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)


@pytest.fixture
def launched():
    with kernels_in_use() as launched:
        yield launched


def normal(shape, seed, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def stepped(name, dtype, steps=3, shape=(18, 261), **options):
    """The paged optimiser's weight and state, and the reference's."""
    ours, theirs, settings = OPTIMIZERS[name]
    model = nn.ParameterList([normal(shape, 0, dtype)])
    exact = nn.Parameter(model[0].detach().double())
    optimizer, reference = ours(model, max_grad_norm=2.0, **settings, **options), theirs([exact], **settings)
    for step in range(steps):
        model[0].grad = normal(shape, step + 1, dtype) * (step + 1)
        exact.grad = model[0].grad.double()
        nn.utils.clip_grad_norm_([exact], 2.0 * (step + 1))
        optimizer.max_grad_norm = 2.0 * (step + 1)
        optimizer.step()
        reference.step()
    assert model[0]._version >= steps  # by which a save knows that it changed
    return model[0].detach(), optimizer.state[model[0]], exact.detach(), reference.state[exact]


@each_optimizer
@pytest.mark.parametrize("shape", [(70, 131), (131,), ()], ids=str)
def test_weights_and_state_match_float64(launched, name, shape):
    weight, state, exact, exact_state = stepped(name, torch.float32, shape=shape)
    assert_within(weight.double(), exact, 1e-6)
    for key in exact_state.keys() - {"step"}:
        assert_within(state[key].double(), exact_state[key], 1e-6 * exact_state[key].abs().max())
    assert f"{name}_kernel" in launched


@pytest.mark.parametrize(("name", "dtype"), [("adamw", torch.float16), ("adafactor", torch.bfloat16)], ids=str)
def test_master_weights_keep_the_exact_value(launched, name, dtype):
    weight, state, exact, _ = stepped(name, dtype, 2, master_weights=True)
    assert_within(state["master"].double(), exact, 1e-6)
    assert_same_bits(weight, state["master"].to(dtype))


@pytest.mark.parametrize(("name", "options"), [("adamw", {"moment_dtype": "bfloat16"}), ("adafactor", {})])
def test_bf16_goes_to_a_neighbour_of_the_exact_value_with_the_right_odds(launched, name, options):
    weight, _, exact, _ = stepped(name, torch.bfloat16, 1, **options)
    gap = 2.0 ** (exact.abs().log2().floor() - 7)
    below, share = (exact / gap).floor() * gap, (exact / gap) % 1
    assert ((weight - exact).abs() <= gap * 1.001 + 1e-7).all()
    for low in (0, 0.25, 0.5, 0.75):
        chosen = (share >= low) & (share < low + 0.25)
        assert abs((weight > below)[chosen].double().mean() - share[chosen].mean()) < 0.05
    assert not torch.equal(weight, stepped(name, torch.bfloat16, 1, seed=1, **options)[0])


@each_optimizer
def test_operands_on_disk_give_the_same_bits(launched, name, tmp_path, monkeypatch):
    monkeypatch.setattr(fused, "UPDATE_BLOCK_ELEMENTS", 64 * 21)
    spill_file, results = SpillFile(lambda: tmp_path, Counters()), []
    for place in (lambda tensor: tensor, functools.partial(spill_file.put, "operand")):
        weight, grad = (normal((137, 21), seed, torch.bfloat16) for seed in range(2))
        optimizer = OPTIMIZERS[name][0](nn.Linear(1, 1), **OPTIMIZERS[name][2])
        specs = optimizer.rule.state(Spec.of(weight))
        state = {key: place(normal(spec.shape, 2, spec.dtype).abs()) for key, spec in specs.items()}
        operands = {
            key: Operand(rows, torch.float32, DEVICE, (key,))
            for key, rows in ({"weight": weight, "grad": place(grad)} | state).items()
        }
        getattr(fused, name)(
            [Change(operands.pop("weight"), operands.pop("grad"), operands, 2)], optimizer.param_groups[0]
        )
        results.append([weight, *(rows[...].cpu() for rows in state.values())])
    assert_same_bits(*results)
    assert len(launched) == (4 if name == "adamw" else 5 + 11)  # whole, then in three blocks


@each_optimizer
def test_a_kernel_that_fails_its_check_is_replaced_by_torch(launched, name, monkeypatch):
    monkeypatch.setattr(fused, "checked", functools.cache(fused.checked.__wrapped__))
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match=f"fused {name} kernel failed the check"):
        patch.setattr(backends, "launch", lambda *arguments, **options: None)
        weight, _, exact, _ = stepped(name, torch.float32)
    assert_within(weight.double(), exact, 1e-6)
