"""Launching a kernel on a GPU, or else under Triton's interpreter, and judging what it wrote."""

import torch
from interpreter import interpreting

from pagemoe.decode.graphs.device import Tiles

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def launch(kernel, grid, *arguments, **constants):
    if DEVICE == "cuda":
        kernel[grid](*arguments, **constants)
        return
    with interpreting() as run:
        run(kernel, grid, *arguments, **constants)


class AtOnce:
    """A device that launches at once."""

    launch, tiles = staticmethod(launch), Tiles(matrix=(64, 128), values=64, splits=2, positions=16)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def unwritten(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


def integers(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def assert_near(found, expected, rounding=0.0):
    """Within a few fp32 roundings of the largest value, and the rounding of `found`'s own dtype."""
    allowed = (2e-6 + rounding) * expected.abs().max() + torch.finfo(found.dtype).eps / 2 * expected.abs()
    assert found.shape == expected.shape and ((found.double() - expected).abs() <= allowed).all()


def rms_norm(x, gain, epsilon):
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gain.double()
