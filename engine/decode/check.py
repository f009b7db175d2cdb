"""Holding each fast block to its stock module, before any is used."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pagemoe.checkpoint import cache_layers
from pagemoe.decode.blocks import Block, Chain, Decoder, Experts, Layer, Mixer, Stock, walk
from pagemoe.decode.describe.decoder import describe
from pagemoe.decode.probe import InFp32, Probe, probe
from pagemoe.decode.state import Sequences, Unfit
from pagemoe.kernels.selfcheck import Check, assert_near, on_its_own_thread
from pagemoe.models.paged import PagedModel

Outputs = tuple[Callable[[Block], Tensor], Tensor]  # of each block, and of the last
_TOLERANCE = 2e-4  # of the largest value. Both sides compute in fp32, and differ by about a hundredth of this.
_ROUTED_TOKENS = 16  # one token alone may choose the same experts by another rule


class _Differs(Exception):
    def __init__(self, module: nn.Module | None) -> None:
        self.module = module


class Runner(NamedTuple):
    accepts: Callable[[Block], bool]
    run: Callable[[Decoder, Chain, Tensor, Sequences], Outputs]  # in fp32, with `stand_in_rows` for the experts


class CheckedBlocks:
    """A model as the blocks that a runner computes rightly. It is checked again only if its modules are others."""

    def __init__(self, what: str) -> None:
        self.failure: str | None = None  # of the check itself
        self._what = what
        self._modules: object = None
        self._look_alikes: frozenset[str] | None = None

    def of(self, model: PagedModel, runner: Runner) -> Decoder | None:
        modules = [(name, type(module)) for name, module in model.named_modules()]
        if self._modules != modules:
            self._look_alikes = None
            with Check(self._what) as check:
                self._look_alikes = on_its_own_thread(lambda: look_alikes(model, runner))
            self._modules, self.failure = modules, check.failure
        return None if self._look_alikes is None else describe(model, self._look_alikes, runner.accepts)


def look_alikes(model: PagedModel, runner: Runner) -> frozenset[str] | None:
    """The names of the modules that are not the blocks that they resemble, or None if the model as a whole is not.

    A tie in a router can fail a block that is right, so a failure is tried again on other values.
    """
    first = _look_alikes(model, runner, 0)
    if first == frozenset():
        return first
    both = first, _look_alikes(model, runner, 1)
    return min((found for found in both if found is not None), key=len, default=None)


def _look_alikes(model: PagedModel, runner: Runner, seed: int) -> frozenset[str] | None:
    try:
        seen = probe(model, seed)
    except Exception:  # a family's own code may raise anything
        return None
    names: set[str] = set()
    while (decoder := describe(seen.shadow, names, runner.accepts)) is not None:
        try:
            with InFp32():
                _compare(runner, decoder, seen)
            return frozenset(names)
        except _Differs as failure:  # what one module of a class does, any may do
            same = {name for name, module in seen.shadow.named_modules() if type(module) is type(failure.module)}
            if same <= names:
                break
            names |= same
    return None


def _compare(runner: Runner, decoder: Decoder, seen: Probe) -> None:
    x, cache = decoder.embedding(seen.token).float() * decoder.embedding_factor, copy.deepcopy(seen.before)
    routed: set[type] = set()
    for layer in decoder.layers:
        _same(x, seen.inputs.get(layer.module), None)  # type: ignore[arg-type]
        try:
            _compare_layer(runner, decoder, layer, x, cache, seen)
        except _Differs as failure:  # a stock block differs only if it was given the wrong input
            stock = any(isinstance(block, Stock) and block.module is failure.module for block in walk((layer,)))
            raise _Differs(layer.module if stock else failure.module) from None
        for block in _mixtures(layer):
            if type(block.module) not in routed:
                routed.add(type(block.module))
                _compare_routing(runner, decoder, block, x.device)
        x = seen.outputs[layer.module][0]  # type: ignore[index]
    _same(_run(runner, decoder, decoder.head, x, cache, seen.position)[1], seen.logits, decoder.head[0].module)


def _compare_layer(runner: Runner, decoder: Decoder, layer: Layer, x: Tensor, cache: Any, seen: Probe) -> None:
    output_of, output = _run(runner, decoder, (layer,), x, cache, seen.position)
    for block in walk(layer.blocks):
        if block.module is not None and block.module is not layer.module:
            _same(output_of(block), seen.outputs.get(block.module), block.module)
        if isinstance(block, Mixer):
            layers = (each.layers[block.index] for each in (cache, seen.after))
            for found, expected in zip(*map(cache_layers.states_of, layers), strict=True):
                _same(found, expected, block.module)
    _same(output, seen.outputs.get(layer.module), layer.module)  # type: ignore[arg-type]


def _mixtures(layer: Layer) -> Iterator[Block]:
    """The blocks that stand for a module which holds a router and its experts."""
    owners = (block for block in walk(layer.blocks) if block.module is not None)
    return (block for block in owners if any(isinstance(inner, Experts) for inner in walk((block,))))


def _compare_routing(runner: Runner, decoder: Decoder, block: Block, device: torch.device) -> None:
    assert block.module is not None
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(_ROUTED_TOKENS, decoder.width, generator=generator, dtype=torch.float32, device="cpu").to(device)
    expected = block.module(x.clone()[None])
    expected = (expected[0] if isinstance(expected, tuple) else expected).reshape(x.shape)
    errors = (_run(runner, decoder, (block,), x, None, 0)[1] - expected).abs().amax(1)
    if int((errors <= _TOLERANCE * expected.abs().max()).sum()) < _ROUTED_TOKENS - 1:  # one may be a tie
        raise _Differs(block.module)


def _run(runner: Runner, decoder: Decoder, blocks: Chain, x: Tensor, cache: Any, position: int) -> Outputs:
    try:
        return runner.run(decoder, blocks, x, Sequences(cache, [position] * len(x), [0] * len(x)))
    except Unfit as error:
        raise _Differs(error.block.module) from None
    except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise _Differs(blocks[0].module) from error  # its sizes disagree, or a stock module wants other arguments


def _same(found: Tensor, expected: Tensor | None, module: nn.Module | None) -> None:
    if expected is None or found.numel() != expected.numel():
        raise _Differs(module)
    try:
        assert_near(found.flatten(), expected.flatten(), _TOLERANCE)
    except ArithmeticError as error:
        raise _Differs(module) from error
