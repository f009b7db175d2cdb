"""The CPU's Adafactor kernel, which takes bf16 matrices that are larger than those of the tiny models."""

import pytest
import torch
from torch import nn

import pagemoe
from pagemoe.kernels.rounding import Operand
from pagemoe.pager.spill_file import SpillFile
from pagemoe.pager.stats import Counters
from pagemoe.training import cpu_update
from pagemoe.training.adafactor import AdafactorRule
from pagemoe.training.change import Change
from support import assert_same_bits

pytestmark = pytest.mark.kernels
SHAPE = (1031, 1027)  # odd, and more than one run of noise
SETTINGS = {"lr": 0.2, "weight_decay": 0.3, "d": 1.0, "eps": (2**-23, 1e-3)}
CPU = torch.device("cpu")


def gradient(seed):
    """Rows and columns of very different sizes, some so small that the variance's floor applies."""
    values = torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed))
    return (values * torch.logspace(-8, 0, SHAPE[0])[:, None] * torch.logspace(-1, 0, SHAPE[1])).bfloat16()


def test_it_is_torchs_adafactor_rounded_without_bias(monkeypatch):
    calls, kernel = [], cpu_update.adafactor
    monkeypatch.setattr(cpu_update, "adafactor", lambda *arguments: calls.append(kernel(*arguments)))
    torch.manual_seed(0)
    ours = nn.Linear(*SHAPE[::-1], bias=False, dtype=torch.bfloat16)
    exact = nn.Parameter(ours.weight.detach().double())
    optimizer, stock = pagemoe.PagedAdafactor(ours, **SETTINGS), torch.optim.Adafactor([exact], **SETTINGS)
    for step in range(3):
        exact.data.copy_(ours.weight)
        ours.weight.grad, exact.grad, optimizer.grad_scale = gradient(step), gradient(step).double() / 4, 0.25
        optimizer.step()
        stock.step()
        for name in ("row_var", "col_var"):
            found = optimizer.state[ours.weight][name].double()
            torch.testing.assert_close(found, stock.state[exact][name], rtol=1e-5, atol=0)
        error = (ours.weight - exact).detach()
        assert (error.abs() <= exact.abs() * 2**-7 + 1e-7).all()  # one of the two neighbours in bf16
        assert abs((error * exact.sign()).mean()) < 0.01 * error.abs().mean()
        assert 0.2 < (ours.weight != exact.bfloat16()).float().mean() < 0.3  # not to nearest
    assert len(calls) == 3


def test_neither_spilling_nor_threads_change_a_bit(tmp_path):
    rule, spill_file, found = AdafactorRule(), SpillFile(lambda: tmp_path, Counters()), []
    group = SETTINGS | {"beta2_decay": -0.8}
    for place, threads in ((lambda _, tensor: tensor, 1), (spill_file.put, 2)):
        tensors = {"weight": gradient(7), "grad": place("grad", gradient(8))}
        tensors |= {"row_var": place("rows", torch.zeros(SHAPE[0], 1)), "col_var": place("", torch.zeros(1, SHAPE[1]))}
        state = {name: Operand(rows, torch.float32, CPU, (name,)) for name, rows in tensors.items()}
        torch.set_num_threads(threads)
        try:
            rule.update([Change(state.pop("weight"), state.pop("grad"), state, 1)], group)
        finally:
            torch.set_num_threads(1)
        found.append({name: rows[...] for name, rows in tensors.items()})
    assert_same_bits(*found)
    assert not torch.equal(found[0]["weight"], gradient(7))
