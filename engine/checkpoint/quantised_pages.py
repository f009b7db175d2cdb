"""A layer's pages from a checkpoint whose experts may be quantised."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from pagemoe.checkpoint.expert_layout import LayerLayout, ParameterLayout
from pagemoe.pager.origins import Assembly, StoredPage
from pagemoe.pager.reader import StoredTensor
from pagemoe.quant.formats import Format
from pagemoe.quant.published import Quantised

View = Mapping[str, StoredTensor | Quantised]
Convert = Callable[[list[Tensor]], Tensor]


def formats_of(layout: LayerLayout, view: View, transposed: bool) -> dict[str, Format]:
    """The projections that stay quantised in a page. Any other is dequantised as its page is read."""
    formats = {}
    for name, parameter in layout.parameters.items():
        stored = [view[key] for keys in parameter.route.parts for key in keys]
        kinds = {(t.format, t.transposed, t.scattered) if isinstance(t, Quantised) else None for t in stored}
        first = stored[0]
        if not isinstance(first, Quantised) or kinds != {(first.format, transposed, False)} or parameter.conversions:
            continue
        if len(parameter.route.parts) == 1 or first.shape[-2] % first.format.block[0] == 0:
            formats[name] = first.format
    return formats


def page_of(layout: LayerLayout, view: View, formats: Mapping[str, Format], expert: int) -> StoredPage:
    tensors = {}
    for name, parameter in layout.parameters.items():
        route = parameter.route
        pieces = [view[keys[expert]] if route.per_expert else view[keys[0]].item(expert) for keys in route.parts]
        quantised = [piece for piece in pieces if isinstance(piece, Quantised)]
        if name in formats:
            for number, suffix in enumerate(formats[name].suffixes):
                tensors[name + suffix] = _end_to_end([piece.parts[number] for piece in quantised])
        else:
            tensors[name] = _dequantised(parameter, pieces) if quantised else parameter.assembly(view, expert)
    return StoredPage(tensors)


def _end_to_end(parts: Sequence[Assembly]) -> Assembly:
    sources = tuple(source for part in parts for source in part.parts)
    return Assembly(sources, partial(_each, parts, torch.cat) if any(part.convert for part in parts) else None)


def _dequantised(parameter: ParameterLayout, pieces: Sequence[StoredTensor | Quantised]) -> Assembly:
    parts = [Assembly(p.sources, p.dense) if isinstance(p, Quantised) else Assembly((p,)) for p in pieces]
    return Assembly(tuple(source for part in parts for source in part.parts), partial(_each, parts, parameter.join))


def _each(parts: Sequence[Assembly], join: Convert, stored: list[Tensor]) -> Tensor:
    values = iter(stored)
    read = [[next(values) for _ in part.parts] for part in parts]
    return join([part.convert(own) if part.convert else own[0] for part, own in zip(parts, read, strict=True)])
