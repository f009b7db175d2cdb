"""Two ways in which a model that runs without a fault gives nonsense."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedConfig

from pagemoe.pager.errors import NOT_FINITE, PagemoeError

_TOKENS_BETWEEN_LOOKS = 32  # on a GPU, where each look waits for the device
_PROCESSORS_POSITION = 2  # among the arguments of `generate`


def longest_context(config: PreTrainedConfig) -> int | None:
    """The positions that a model was made for, with any stretching of its rotary embedding."""
    text = vars(config.get_text_config())
    if not (positions := text.get("max_position_embeddings")):
        return None
    rope = text.get("rope_parameters") or {}
    unstretched = rope.get("original_max_position_embeddings") or positions
    return max(positions, int(unstretched * (rope.get("factor") or 1)))


def check_positions(config: PreTrainedConfig, length: int) -> None:
    if length > (vars(config).get("max_position_embeddings") or 0) and length > (
        most := longest_context(config) or length
    ):
        # The text is the same for every length, so that Python shows it once.
        warnings.warn(
            f"the context is longer than the {most} positions that this model was made for; expect poor output",
            stacklevel=1,
        )


class FiniteScores:
    """A logits processor that notices NaN and infinity. `generate` would choose token 0 from them, for ever."""

    def __init__(self) -> None:
        self._sound: Tensor | None = None
        self._tokens = 0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        sound = scores.amax() < torch.inf  # minus infinity only bans a token
        self._sound = sound if self._sound is None else self._sound & sound
        self._tokens += 1
        if scores.is_cpu:
            self.check()
            return scores
        if self._tokens % _TOKENS_BETWEEN_LOOKS == 1:
            self.check()
        return torch.where(sound, scores, 0.0)  # drawing from NaN is a device assert, which ends all use of the GPU

    def check(self) -> None:
        if self._sound is not None and not self._sound:
            raise PagemoeError(NOT_FINITE)


@contextmanager
def finite_scores(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """The arguments of `generate`, with a `FiniteScores` before the caller's own processors."""
    guard, at = FiniteScores(), _PROCESSORS_POSITION
    given = args[at] if len(args) > at else kwargs.get("logits_processor")
    processors = LogitsProcessorList([guard, *(given or ())])
    if len(args) > at:
        yield (*args[:at], processors, *args[at + 1 :]), kwargs
    else:
        yield args, kwargs | {"logits_processor": processors}
    guard.check()
