"""Holding each fast block to its stock module, before any is used."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pagemoe.checkpoint import cache_layers
from pagemoe.decode.blocks import Block, Chain, Decoder, Experts, Layer, Mixer, Stock, walk
from pagemoe.decode.cpu.lowering import accepts
from pagemoe.decode.cpu.state import Sequences, Unfit
from pagemoe.decode.cpu.step import Step
from pagemoe.decode.describe.decoder import describe
from pagemoe.decode.probe import InFp32, Probe, probe, stand_in_rows
from pagemoe.experts.step import StepContext
from pagemoe.kernels.matrix import cpu_kernels
from pagemoe.kernels.selfcheck import assert_near
from pagemoe.models.paged import PagedModel

_TOLERANCE = 2e-4  # of the largest value. Both sides compute in fp32, and differ by about a hundredth of this.
_ROUTED_TOKENS = 16  # one token alone may choose the same experts by another rule


class _Differs(Exception):
    def __init__(self, module: nn.Module | None) -> None:
        self.module = module


def look_alikes(model: PagedModel) -> frozenset[str] | None:
    """The names of the modules that are not the blocks that they resemble, or None if the model as a whole is not.

    A tie in a router can fail a block that is right, so a failure is tried again on other values.
    """
    first = _look_alikes(model, 0)
    if first == frozenset():
        return first
    return min((found for found in (first, _look_alikes(model, 1)) if found is not None), key=len, default=None)


def _look_alikes(model: PagedModel, seed: int) -> frozenset[str] | None:
    try:
        seen = probe(model, seed)
    except Exception:  # a family's own code may raise anything
        return None
    names: set[str] = set()
    while (decoder := describe(seen.shadow, names, accepts)) is not None:
        try:
            with InFp32():
                _compare(decoder, seen)
            return frozenset(names)
        except _Differs as failure:  # what one module of a class does, any may do
            same = {name for name, module in seen.shadow.named_modules() if type(module) is type(failure.module)}
            if same <= names:
                break
            names |= same
    return None


def _compare(decoder: Decoder, seen: Probe) -> None:
    x, cache = decoder.embedding(seen.token).float() * decoder.embedding_factor, copy.deepcopy(seen.before)
    routed: set[type] = set()
    for layer in decoder.layers:
        _same(x, seen.inputs.get(layer.module), None)  # type: ignore[arg-type]
        try:
            _compare_layer(decoder, layer, x, cache, seen)
        except _Differs as failure:  # a stock block differs only if it was given the wrong input
            stock = any(isinstance(block, Stock) and block.module is failure.module for block in walk((layer,)))
            raise _Differs(layer.module if stock else failure.module) from None
        for block in _mixtures(layer):
            if type(block.module) not in routed:
                routed.add(type(block.module))
                _compare_routing(decoder, block)
        x = seen.outputs[layer.module][0]  # type: ignore[index]
    _same(_run(decoder, decoder.head, x, cache, seen.position)[1], seen.logits, decoder.head[0].module)


def _compare_layer(decoder: Decoder, layer: Layer, x: Tensor, cache: Any, seen: Probe) -> None:
    step, output = _run(decoder, (layer,), x, cache, seen.position)
    for block in walk(layer.blocks):
        if block.module is not None and block.module is not layer.module:
            _same(step.output_of(block), seen.outputs.get(block.module), block.module)
        if isinstance(block, Mixer):
            for found, expected in zip(*(_state(c.layers[block.index]) for c in (cache, seen.after)), strict=True):
                _same(found, expected, block.module)
    _same(output, seen.outputs.get(layer.module), layer.module)  # type: ignore[arg-type]


def _state(layer: Any) -> list[Tensor]:
    return [state for state in cache_layers.recurrent_states(layer) or (layer.keys, layer.values) if state is not None]


def _mixtures(layer: Layer) -> Iterator[Block]:
    """The blocks that stand for a module which holds a router and its experts."""
    owners = (block for block in walk(layer.blocks) if block.module is not None)
    return (block for block in owners if any(isinstance(inner, Experts) for inner in walk((block,))))


def _compare_routing(decoder: Decoder, block: Block) -> None:
    assert block.module is not None
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(_ROUTED_TOKENS, decoder.width, generator=generator, dtype=torch.float32, device="cpu")
    expected = block.module(x.clone()[None])
    expected = (expected[0] if isinstance(expected, tuple) else expected).reshape(x.shape)
    errors = (_run(decoder, (block,), x, None, 0)[1] - expected).abs().amax(1)
    if int((errors <= _TOLERANCE * expected.abs().max()).sum()) < _ROUTED_TOKENS - 1:  # one may be a tie
        raise _Differs(block.module)


def _run(decoder: Decoder, blocks: Chain, x: Tensor, cache: Any, position: int) -> tuple[Step, Tensor]:
    batch = [Sequences(cache, [position] * len(x), [0] * len(x))]
    try:
        step = Step(decoder, blocks, torch.float32, torch.float32, _mix)
        step.bind(batch, 1)
        return step, step.run(x, batch, StepContext(), cpu_kernels().use_threads(torch.get_num_threads()), False)
    except Unfit as error:
        raise _Differs(error.mixer.module) from None
    except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise _Differs(blocks[0].module) from error  # its sizes disagree, or a stock module wants other arguments


def _mix(x: np.ndarray, choices: np.ndarray) -> np.ndarray:
    return stand_in_rows(torch.from_numpy(x), torch.from_numpy(choices)).numpy()


def _same(found: Tensor, expected: Tensor | None, module: nn.Module | None) -> None:
    if expected is None or found.numel() != expected.numel():
        raise _Differs(module)
    try:
        assert_near(found.flatten(), expected.flatten(), _TOLERANCE)
    except ArithmeticError as error:
        raise _Differs(module) from error
