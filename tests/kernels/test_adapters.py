"""The CPU kernel of unmerged adapters, against float64."""

import pytest
import torch

from pagemoe.kernels.adapters import add_update, with_update
from support import assert_same_bits

INPUTS, OUTPUTS, SCALE = 288, 352, -1.75


def drawn(tokens, rank, dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = (tokens, OUTPUTS), (tokens, INPUTS), (rank, INPUTS), (OUTPUTS, rank)
    y, x, down, up = (torch.randn(shape, generator=generator) for shape in shapes)
    return y.to(dtype), x.to(dtype), down / 16, up


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "rank"), [(0, 8), (1, 1), (7, 5), (38, 64)])
def test_the_update_is_added_in_fp32_and_rounded_once(tokens, rank, dtype):
    y, x, down, up = drawn(tokens, rank, dtype)
    expected = y.double() + SCALE * x.double() @ down.double().T @ up.double().T
    assert add_update(y, x, down, up, SCALE)
    torch.testing.assert_close(y.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=3e-5)


@pytest.mark.parametrize(("tokens", "rank"), [(1, 1), (7, 5), (38, 40)])
def test_gradients_are_summed_in_fp32_and_rounded_once(tokens, rank):
    own = [t.requires_grad_() for t in drawn(tokens, rank, torch.bfloat16)]
    y, x, down, up = exact = [t.detach().double().requires_grad_() for t in own]
    dy = own[0].detach().flip(1)
    found = torch.autograd.grad(with_update(*own, SCALE), own, dy)
    expected = torch.autograd.grad(y + SCALE * x @ down.T @ up.T, exact, dy.double())
    for one, other in zip(found, expected, strict=True):
        torch.testing.assert_close(
            one.double(), other, rtol=torch.finfo(one.dtype).eps / 2, atol=2e-6 * other.abs().max()
        )


def test_other_tokens_change_no_bit():
    y, x, down, up = drawn(7, 8, torch.float32)
    alone = y.clone()
    assert add_update(y, x, down, up, SCALE)
    assert all(add_update(alone[n], x[n], down, up, SCALE) for n in range(len(x)))
    assert_same_bits(y, alone)


def test_what_the_kernel_cannot_read_is_left_alone():
    y, x, down, up = drawn(3, 8, torch.float32)
    before = y.clone()
    assert not add_update(y, x, down.bfloat16(), up.bfloat16(), SCALE)
    assert not add_update(y, x, down, up.T.contiguous().T, SCALE)
    assert not add_update(y, x[:, 1:], down[:, 1:].contiguous(), up, SCALE)
    assert_same_bits(y, before)
