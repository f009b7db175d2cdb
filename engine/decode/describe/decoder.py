"""How a model's layers are wired, and what comes before and after them."""

import inspect
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from torch import nn

from pagemoe.checkpoint import cache_layers
from pagemoe.decode.blocks import Angles, Block, Chain, Decoder, Layer, Linear, Residual, Scale, Stock, Sum, walk
from pagemoe.decode.describe.feed_forward import experts, feed_forward
from pagemoe.decode.describe.mixers import mixer
from pagemoe.decode.describe.parts import Parts, Unknown, norm, projection
from pagemoe.decode.stock import takes_cache
from pagemoe.models.paged import PagedModel

# A module that lacks an attribute, or holds something else under its name, is not the block that it resembles.
_UNLIKE = (Unknown, AttributeError, TypeError)
_MEDIA = ("image", "video", "audio")
_FEED_FORWARD = ("mlp", "feed_forward", "block_sparse_moe", "shared_mlp")


def describe(
    model: PagedModel, stock: Container[str] = (), accepts: Callable[[Block], bool] = lambda _: True
) -> Decoder | None:
    """None if the model is not a stack of layers between an embedding and a head.

    The modules named in `stock` are left as they are, and so are those with a block that a runner does not accept.
    """
    names = {module: name for name, module in model.named_modules()}
    base = text_stack(model)
    try:
        embedding, windows = model.get_input_embeddings(), cache_layers.windows_of(model)
        reader = _Reader(lambda module: names[module] in stock, accepts, embedding.embedding_dim)
        last_norm = next(
            getattr(base, name)
            for name in ("norm", "norm_f", "embedding_norm", "final_layernorm")
            if hasattr(base, name)
        )
        if windows is None or len(windows) != len(base.layers):
            return None
        layers = [reader.layer(layer, _angles(base, n), windows[n]) for n, layer in enumerate(base.layers)]
        head = model.get_output_embeddings()
        return Decoder(
            embedding=embedding,
            embedding_factor=getattr(base, "embedding_multiplier", 1.0),
            layers=tuple(layers),
            head=(reader.norm(last_norm), Linear(projection=projection(head))),
            logits_divisor=getattr(base.config, "logits_scaling", 1.0),
            logits_cap=getattr(base.config, "final_logit_softcapping", None),
            width=reader.width,
            windows=tuple(windows),
            placeholders=frozenset(getattr(model.config, f"{kind}_token_id", None) for kind in _MEDIA) - {None},
        )
    except (*_UNLIKE, StopIteration):
        return None


def text_stack(model: PagedModel) -> Any:
    """The module that holds the layers."""
    return getattr(model.base_model, "language_model", model.base_model)


def _angles(base: Any, index: int) -> Angles | None:
    if (module := getattr(base, "rotary_emb", None) or getattr(base, "pos_emb", None)) is None:
        return None
    by_type = "layer_type" in inspect.signature(module.forward).parameters and not hasattr(module, "inv_freq")
    return Angles(module, base.config.layer_types[index] if by_type else None)


@dataclass(frozen=True)
class _Reader:
    is_stock: Callable[[nn.Module], bool]
    accepts: Callable[[Block], bool]
    width: int

    def layer(self, module: nn.Module, angles: Angles | None, window: int | None) -> Layer:
        block = self._or_stock(
            module, lambda: Layer(module=module, blocks=self._wiring(module, angles, window)), angles
        )
        return block if isinstance(block, Layer) else Layer(module=module, blocks=(block,))

    def norm(self, module: nn.Module) -> Block:
        return self._or_stock(module, lambda: norm(module, self.width))

    def _feed_forward(self, module: nn.Module) -> Block:
        return self._or_stock(module, lambda: feed_forward(module))

    def _or_stock(self, module: nn.Module, read: Callable[[], Block], angles: Angles | None = None) -> Block:
        try:
            if not self.is_stock(module) and all(map(self.accepts, walk((block := read(),)))):
                return block
        except _UNLIKE:
            pass
        return Stock(module=module, angles=angles)

    def _wiring(self, module: nn.Module, angles: Angles | None, window: int | None) -> Chain:
        parts, factor = Parts(module), getattr(module, "residual_multiplier", 1.0)

        def normed(*names: str) -> Block:
            return self.norm(parts.take(*names))

        def mixing(child: nn.Module) -> Block:
            return self._or_stock(child, lambda: mixer(child, angles, window), angles)

        blocks: Chain
        if "mixer" in parts.left:  # one block to a layer
            only = parts.take("mixer")
            blocks = (
                Residual(branch=(normed("norm"), mixing(only) if takes_cache(only) else self._feed_forward(only))),
            )
        else:
            mixers = [name for name, part in parts.left.items() if isinstance(part, nn.Module) and takes_cache(part)]
            first: Chain = normed("input_layernorm", "operator_norm"), mixing(parts.take(*mixers))
            mlps = [self._feed_forward(parts.take(name)) for name in _FEED_FORWARD if name in parts.left]
            if not mlps:
                raise Unknown
            second: Chain = (Sum(branches=tuple((mlp,) for mlp in mlps)),)
            if "post_feedforward_layernorm" in parts.left or "post_mlp_layernorm" in parts.left:  # a norm at each end
                first = *first, normed("post_attention_layernorm")
                second = normed("pre_feedforward_layernorm", "pre_mlp_layernorm"), *second
                if "experts" in parts.left:  # beside the MLP, with norms of their own
                    before = (normed("pre_feedforward_layernorm_2"),)
                    routed = experts(parts.take("router"), parts.take("experts"), before, parts)
                    dense = *second, normed("post_feedforward_layernorm_1")
                    second = (Sum(branches=((routed, normed("post_feedforward_layernorm_2")), dense)),)
                second = *second, normed("post_feedforward_layernorm", "post_mlp_layernorm")
            else:
                second = normed("post_attention_layernorm", "ffn_norm", "pre_ff_layernorm"), *second
            blocks = Residual(branch=first, factor=factor), Residual(branch=second, factor=factor)
        if (scalar := parts.optional("layer_scalar")) is not None:
            blocks = *blocks, Scale(weight=scalar)
        parts.finish()
        return blocks
