"""Whether a layer may use the grouped kernels. Each kind of expert is first tried on a small one of that kind."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pagemoe.experts.driver import Arrival
from pagemoe.experts.gradients import squared_norm
from pagemoe.experts.maths import BIAS, LORA_A, LORA_B, ExpertMaths, swiglu
from pagemoe.experts.routing import Routing
from pagemoe.kernels import backends, selfcheck
from pagemoe.kernels.matrix import FEW_ROWS
from pagemoe.pager.buffers import round_up
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import PageLayout, Tensors
from pagemoe.pager.pool import Page
from pagemoe.pager.slots import allocate_slots

# More than one tile in each direction, and none of them full.
_HIDDEN, _INNER, _RANK, _LOADS = 160, 96, 64, (131, 3)


class Kind(NamedTuple):
    maths: ExpertMaths
    device: torch.device
    dtype: torch.dtype  # of the rows
    stored: torch.dtype  # of weights that are not quantised
    biased: bool
    hidden: int = _HIDDEN
    inner: int = _INNER
    rank: int = 8


def uses_tiles(maths: ExpertMaths, specs: Mapping[str, Spec], routing: Routing, hidden: Tensor) -> bool:
    """This must not depend on what is resident. A few tokens are better served by `Matrix`."""
    if not backends.runs_triton(hidden.device) or routing.token_count <= FEW_ROWS:
        return False
    if any(format is None or format.gpu_decoder is None for format in maths.formats):
        return False
    stored = hidden.dtype if maths.quantised else specs[maths.last].dtype
    if hidden.dtype not in backends.DTYPES or stored not in backends.DTYPES:
        return False
    # Any other activation is torch's work, and may know the model's width.
    maths = maths if maths.activation is swiglu else replace(maths, activation=F.gelu)
    rank = specs[maths.last + LORA_A].shape[0] if maths.lora_scale else 0
    units = [format.unit.columns for format in maths.formats if format] or [1]
    enough = round_up(_HIDDEN, units[0]), round_up(_INNER, units[-1]), _RANK
    sizes = map(_stand_in, (hidden.shape[1], maths.shape(specs, maths.last)[1], rank), enough)
    return checked(Kind(maths, hidden.device, hidden.dtype, stored, maths.last + BIAS in specs, *sizes))


def _stand_in(size: int, enough: int) -> int:
    """A small size that runs the same binaries. Those depend on a size's tile, and on whether 16 divides it."""
    return min(size, enough + size % 32)


@cache
def checked(kind: Kind) -> bool:
    return selfcheck.passes("the grouped kernels", partial(_compare, kind))


def _compare(kind: Kind) -> None:
    from pagemoe.experts.executors import tiled

    maths, generator = kind.maths, torch.Generator().manual_seed(0)
    samples = [_sample(kind, generator) for _ in _LOADS]
    weights, adapters = (_in_slots([sample[part] for sample in samples], kind.device) for part in (0, 1))
    pages = [weight | adapter for weight, adapter in zip(weights, adapters, strict=True)]
    trained = adapters if maths.lora_scale else [] if maths.quantised else weights
    # The first gradient is fresh, and the second is added to.
    found = [Page((0, e), tensors, e == 0) for e, tensors in enumerate(_in_slots(trained, kind.device))]
    expected = [Page(p.key, {n: t.to(torch.float32, copy=True) for n, t in p.tensors.items()}, p.fresh) for p in found]
    index = torch.repeat_interleave(torch.tensor(_LOADS))[torch.randperm(sum(_LOADS), generator=generator)]
    widths = kind.hidden, kind.hidden, 1
    x, dy, factors = (_random((len(index), n), generator).to(kind.device, kind.dtype) for n in widths)
    index = index.to(kind.device)
    routing = Routing(index[:, None], len(_LOADS))

    arrivals = [Arrival(expert, page, found[expert] if found else None) for expert, page in enumerate(pages)]
    forward, backward = (
        tiled.Forward(maths, routing, x, factors, kind.hidden),
        tiled.Backward(maths, routing, x, factors, dy),
    )
    forward.add_wave(arrivals)
    squares = backward.add_wave(arrivals)
    y, (d_x, d_factors) = forward.finish(), backward.finish()

    # The floor allows for a torch that has been told to use TF32.
    near = partial(
        selfcheck.assert_near, share=max(4 * torch.finfo(t).eps for t in (kind.dtype, kind.stored, torch.half))
    )
    for expert, page in enumerate(pages):
        own, gradient = index == expert, expected[expert] if expected else None
        near(y[own], maths.forward(page, x[own].float()) * factors[own])
        plain = maths.backward(page, x[own].float(), dy[own].float(), factors[own, 0], gradient)
        near(d_x[own], plain.inputs)
        if expert == 0:  # the other's few sums may all be near zero
            near(d_factors[own], plain.scales)
        if gradient is not None and squares is not None:
            near(squares[expert], squared_norm(*gradient.tensors.values()))
            for name, tensor in gradient.tensors.items():
                near(found[expert].tensors[name], tensor)


def _random(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _sample(kind: Kind, generator: torch.Generator) -> tuple[Tensors, Tensors]:
    """One expert's weights and adapters."""
    maths, weights, adapters = kind.maths, {}, {}
    first = (kind.inner * (2 if maths.activation is swiglu else 1), kind.hidden)
    shapes = (first, (kind.hidden, kind.inner)) if maths.first else ((kind.hidden, kind.hidden),)
    for name, (outputs, inputs) in zip(maths.projections, shapes, strict=True):
        if (format := maths.format_of(name)) is None:
            shape = (inputs, outputs) if maths.transposed else (outputs, inputs)
            weights[name] = (_random(shape, generator) * inputs**-0.5).to(kind.stored)
        else:
            parts = format.sample(outputs, inputs, generator)
            weights |= {name + suffix: part for suffix, part in zip(format.suffixes, parts, strict=True)}
        if kind.biased:
            weights[name + BIAS] = _random((outputs,), generator).to(kind.stored)
        if maths.lora_scale:
            adapters[name + LORA_A] = _random((kind.rank, inputs), generator) * inputs**-0.5
            adapters[name + LORA_B] = _random((outputs, kind.rank), generator) * kind.rank**-0.5 / maths.lora_scale
    return weights, adapters


def _in_slots(pages: list[Tensors], device: torch.device) -> list[Tensors]:
    layout = PageLayout({name: Spec.of(tensor) for name, tensor in pages[0].items()} if pages else {})
    slots = allocate_slots(len(pages), layout.nbytes, device)[1]
    return [
        {name: view.copy_(page[name]) for name, view in slot.views(layout).items()}
        for slot, page in zip(slots, pages, strict=True)
    ]
