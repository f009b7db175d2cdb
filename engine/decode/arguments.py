"""Which passes a runner may take: those that ask for nothing that it would skip."""

from typing import Any

from torch import Tensor

from pagemoe.checkpoint import cache_layers, internals
from pagemoe.decode.cpu.linear import untracked
from pagemoe.decode.state import Sequences
from pagemoe.models.paged import PagedModel

_UNDERSTOOD = {"input_ids", "attention_mask", "position_ids", "cache", "past_key_values", "cache_position"}
_HARMLESS = {"use_cache", "logits_to_keep", "return_dict"}


def only_infers(model: PagedModel) -> bool:
    extras = (getattr(model.config, name, None) for name in ("output_hidden_states", "output_attentions"))
    return not model.training and untracked() and not any(extras)


def single_tokens(model: PagedModel, arguments: dict[str, Any], most: int) -> tuple[Tensor, Sequences] | None:
    """A token for each of up to `most` sequences that continue a cache, if that is all that is asked."""
    ids, cache = arguments.get("input_ids"), internals.cache_in(arguments)
    if ids is None or ids.shape[1:] != (1,) or not 0 < len(ids) <= most or ids.is_floating_point():
        return None
    if ids.device != model.pager.cache.planner.device or not _is_plain(arguments) or not cache_layers.layers_of(cache):
        return None
    length = internals.cache_length(cache)
    positions = _positions(arguments.get("position_ids"), len(ids), length)
    padding = _left_padding(arguments.get("attention_mask"), len(ids), length)
    return (
        None
        if positions is None or padding is None or not length
        else (ids[:, 0], Sequences(cache, positions, padding))
    )


def one_each(caches: list[Any]) -> list[Sequences] | None:
    """For caches that each hold one sequence."""
    if not all(map(cache_layers.layers_of, caches)):
        return None
    return [Sequences(cache, [internals.cache_length(cache)], [0]) for cache in caches]


def _is_plain(arguments: dict[str, Any]) -> bool:
    others = (value for name, value in arguments.items() if name not in _UNDERSTOOD and name not in _HARMLESS)
    return all(value is None or value is False for value in others)


def _left_padding(mask: Any, sequences: int, length: int) -> list[int] | None:
    """How many positions at the start of each sequence the mask hides, or None if it does anything else."""
    if mask is None:
        return [0] * sequences
    if not isinstance(mask, Tensor) or mask.shape != (sequences, length + 1):
        return None
    shown = mask.bool().cpu().numpy()
    padding = (~shown).sum(1)
    return padding.tolist() if (shown.argmax(1) == padding).all() else None


def _positions(given: Any, sequences: int, length: int) -> list[int] | None:
    """One for each sequence. A model that also takes images has several, which are the same for text."""
    if given is None:
        return [length] * sequences
    if not isinstance(given, Tensor) or given.shape[-2:] not in ((sequences, 1), (1, 1)) or given.is_floating_point():
        return None
    first, *others = given.reshape(-1, given.shape[-2]).tolist()
    return first * (sequences // len(first)) if all(other == first for other in others) else None
