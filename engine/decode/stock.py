"""Calling a stock module on single tokens, as the layer around it would."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from pagemoe.checkpoint import internals
from pagemoe.decode.blocks import Angles


def call_stock(module: Any, angles: Angles | None, x: Tensor, cache: Any, positions: Tensor) -> Tensor:
    """`x` is `[sequences, 1, width]`. There is no mask, so the cache must hold just what the module is to see."""
    names = _parameters(type(module).forward)
    offered: dict[str, Any] = {"attention_mask": None, "position_ids": positions, "use_cache": True}
    offered |= {"shared_kv_states": {}, internals.cache_argument(names): cache}
    if "position_embeddings" in names:
        offered["position_embeddings"] = angles and angles(positions, x.dtype)
    output = module(x, **{name: value for name, value in offered.items() if name in names})
    return (output[0] if isinstance(output, tuple) else output).contiguous()


def takes_cache(module: Any) -> bool:
    names = _parameters(type(module).forward)
    return internals.cache_argument(names) in names


@functools.cache
def _parameters(forward: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)
