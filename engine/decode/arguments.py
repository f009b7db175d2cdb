"""Whether a forward pass's arguments ask for nothing that a runner would skip."""

from typing import Any

from torch import Tensor

_UNDERSTOOD = {"input_ids", "attention_mask", "position_ids", "cache", "past_key_values", "cache_position"}
_HARMLESS = {"use_cache", "logits_to_keep", "return_dict"}


def is_plain(arguments: dict[str, Any]) -> bool:
    """The mask aside, which is for `left_padding`."""
    others = (value for name, value in arguments.items() if name not in _UNDERSTOOD and name not in _HARMLESS)
    return all(value is None or value is False for value in others)


def left_padding(mask: Any, sequences: int, length: int) -> list[int] | None:
    """How many positions at the start of each sequence the mask hides, or None if it does anything else."""
    if mask is None:
        return [0] * sequences
    if not isinstance(mask, Tensor) or mask.shape != (sequences, length + 1):
        return None
    shown = mask.bool().cpu().numpy()
    padding = (~shown).sum(1)
    return padding.tolist() if (shown.argmax(1) == padding).all() else None
