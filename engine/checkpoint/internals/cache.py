"""transformers' KV cache: its name among arguments, its size, and copies of its first tokens."""

from collections.abc import Container, Mapping
from typing import Any

from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache
from transformers.modeling_outputs import MoeCausalLMOutputWithPast


def cache_in(arguments: Mapping[str, Any]) -> Any:
    """The KV cache among a forward pass's keyword arguments, whose name depends on the release."""
    return next((arguments[k] for k in ("cache", "past_key_values") if arguments.get(k) is not None), None)


def cache_length(cache: Any) -> int:
    return 0 if cache is None else int(cache.get_seq_length())


def cache_argument(names: Container[str]) -> str:
    """Which of a module's arguments takes the KV cache."""
    return next((name for name in ("cache", "cache_params") if name in names), "past_key_values")


def new_cache(model: PreTrainedModel) -> Any:
    return DynamicCache(config=model.config)


def cache_keyword(cache: Any, given: Mapping[str, Any] = {}) -> dict[str, Any]:
    """The KV cache under the name that it has in `given`, or else under this release's name for it."""
    usual = "cache" if "cache" in MoeCausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
    return {next((name for name in ("cache", "past_key_values") if name in given), usual): cache}
