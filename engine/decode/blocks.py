"""A decoder as lists of blocks. It says what is computed, on the model's own tensors, and nothing of any back end.

Every block takes one vector for each token and gives another. A block's `module` is the stock module whose output it
must equal, if there is one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from typing import TypeAlias

import torch
from torch import Tensor, nn

from pagemoe.experts.module import ExpertsModule
from pagemoe.kernels.projection import Activation, Projection


@dataclass(frozen=True, kw_only=True, eq=False)
class Block:
    module: nn.Module | None = None


Chain: TypeAlias = tuple[Block, ...]  # one after another


@dataclass(frozen=True, kw_only=True, eq=False)
class Residual(Block):
    """`x + factor * branch(x)`."""

    branch: Chain
    factor: float = 1.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Sum(Block):
    branches: tuple[Chain, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class Scale(Block):
    """`x * weight * factor`. The weight is one number, or one for each value."""

    weight: Tensor
    factor: float = 1.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Linear(Block):
    projection: Projection


@dataclass(frozen=True, kw_only=True, eq=False)
class Norm(Block):
    """RMSNorm over each run of `size` values, times `offset + gain`. A gain shorter than the input repeats."""

    size: int
    epsilon: float
    gain: Tensor | None
    offset: float = 0.0


@dataclass(frozen=True)
class Angles:
    """The stock module that turns positions into rotary embeddings."""

    module: nn.Module
    layer_type: str | None  # if it has a set of frequencies for each

    def __call__(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor] | Tensor:
        like = torch.empty(0, dtype=dtype, device=positions.device)
        if hasattr(self.module, "mrope_section"):  # time, height and width, which are alike for text
            positions = positions.expand(3, -1, -1)
        return self.module(like, positions, *([self.layer_type] if self.layer_type else []))

    def cos_and_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        found = self(positions, torch.float32)
        return (found.real, found.imag) if isinstance(found, Tensor) else found


class Pairing(IntEnum):
    """Which two values of a head turn together."""

    HALVES = 0  # i and i + pairs
    ADJACENT = 1  # 2i and 2i + 1
    ADJACENT_TO_HALVES = 2  # those, with the results put at i and i + pairs


@dataclass(frozen=True)
class Rotary:
    angles: Angles
    pairs: int  # the values past them stay as they are
    pairing: Pairing


@dataclass(frozen=True, kw_only=True, eq=False)
class Mixer(Block):
    """A block that keeps state between tokens, in layer `index` of transformers' cache."""

    index: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Attention(Mixer):
    query: Projection
    key: Projection
    value: Projection | None  # without one, values are the keys as projected
    output: Projection
    heads: int
    key_heads: int
    scale: float
    rotary: Rotary | None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    sinks: Tensor | None = None  # for each head, a score that has no value
    window: int | None = None  # positions attended to, the token's own included
    clip: float | None = None  # of queries, keys and values, after their norms
    gated: bool = False  # each head's query is followed by a gate, whose sigmoid scales the head's output

    @property
    def key_size(self) -> int:
        return self.key.outputs // self.key_heads

    @property
    def value_size(self) -> int:
        return self.output.inputs // self.heads


@dataclass(frozen=True, kw_only=True, eq=False)
class LatentAttention(Mixer):
    """Multi-head latent attention. The cache holds each position's latent as its key, and its rotated part as value."""

    query: Chain  # to each head's plain part, then its rotated part
    compress: Projection  # to the latent, then the rotated part that all heads share
    latent_norm: Norm
    expand: Projection  # from the latent to each head's plain key, then its value
    output: Projection
    heads: int
    scale: float
    rotary: Rotary

    @property
    def latent_size(self) -> int:
        return self.expand.inputs

    @property
    def value_size(self) -> int:
        return self.output.inputs // self.heads

    @property
    def plain_size(self) -> int:
        return self.expand.outputs // self.heads - self.value_size


@dataclass(frozen=True, eq=False)
class Convolution:
    """Causal, over each channel's last few values."""

    weight: Tensor  # [channels, 1, taps]
    bias: Tensor | None


@dataclass(frozen=True, kw_only=True, eq=False)
class DeltaNet(Mixer):
    """The gated delta net. Its state is `[heads, key_size, value_size]`."""

    inputs: tuple[Projection, ...]  # end to end: queries, keys, values, the output's gate, write strengths, time steps
    order: Tensor | None  # where those are in the projections' outputs, if not in that order
    convolution: Convolution
    log_rate: Tensor
    step_bias: Tensor
    norm: Norm
    output: Projection
    heads: int
    key_heads: int
    key_size: int
    value_size: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Mamba2(Mixer):
    """Its state is `[heads, head_size, state_size]`."""

    input: Projection  # to the output's gate, x, B, C and time steps
    convolution: Convolution
    log_rate: Tensor
    step_bias: Tensor
    skip: Tensor
    norm: Norm
    output: Projection
    heads: int
    groups: int
    head_size: int
    state_size: int


@dataclass(frozen=True, kw_only=True, eq=False)
class ShortConvolution(Mixer):
    """`output(C * convolution(B * x))`."""

    input: Projection  # to B, C and x
    convolution: Convolution
    output: Projection


@dataclass(frozen=True, kw_only=True, eq=False)
class Mlp(Block):
    inputs: tuple[Projection, ...]  # end to end, they give what the activation takes
    activation: Activation
    output: Projection
    output_gate: Projection | None = None  # to one number, whose sigmoid scales the output


@dataclass(frozen=True, kw_only=True, eq=False)
class Router:
    """Chooses by score plus `choice_bias`, among the best groups. The weights come from the scores alone."""

    logits: Chain
    top_k: int
    sigmoid: bool = False  # else the scores are a softmax
    choice_bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    group_rank: int = 2  # a group is worth the sum of this many of its best
    renormalise: bool = True
    epsilon: float = 0.0  # added to the sum that renormalises
    factor: float = 1.0
    expert_factors: Tensor | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Experts(Block):
    """The weighted sum of the experts that the router chooses. Their pages and maths are `paged.local`'s."""

    router: Router
    paged: ExpertsModule
    before: Chain = ()  # the experts get its output, and the router the block's input


@dataclass(frozen=True, kw_only=True, eq=False)
class Stock(Block):
    """Any other block, or a whole layer: its module is called."""

    angles: Angles | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Layer(Block):
    blocks: Chain


@dataclass(frozen=True, kw_only=True, eq=False)
class Decoder:
    embedding: nn.Module
    embedding_factor: float
    layers: tuple[Layer, ...]
    head: Chain  # the last norm, and the projection to logits
    logits_divisor: float
    logits_cap: float | None  # `cap * tanh(logits / cap)`
    width: int
    windows: tuple[int | None, ...]  # of each layer of the cache that the model makes for itself
    placeholders: frozenset[int | None]  # tokens that stand for other media, and are not embedded as the rest are

    def blocks(self) -> Iterator[Block]:
        return walk((*self.layers, *self.head))


def walk(chain: Chain) -> Iterator[Block]:
    """Every block in the order in which their outputs are known, and so each after those inside it."""
    for block in chain:
        match block:
            case Layer(blocks=inner) | Residual(branch=inner) | Experts(before=inner):
                yield from walk(inner)
            case Sum(branches=branches):
                for branch in branches:
                    yield from walk(branch)
        yield block


def following_routers(chain: Chain) -> dict[Experts, tuple[Chain, Experts]]:
    """For each block of experts, the next layer's if that is one too, after the norms before its router."""
    pairs = pairwise(_routers_in(chain))
    return {one: (norms, other) for (_, one), (norms, other) in pairs if one.paged.local.next is other.paged.local}


def _routers_in(chain: Chain, norms: Chain = ()) -> Iterator[tuple[Chain, Experts]]:
    """Each block of experts, after the blocks that lie between the residual stream and its router."""
    for block in chain:
        match block:
            case Layer(blocks=inner) | Residual(branch=inner):
                yield from _routers_in(inner)
            case Sum(branches=branches):
                for branch in branches:
                    yield from _routers_in(branch, norms)
            case Experts():
                yield norms, block
            case Norm():
                norms = *norms, block
