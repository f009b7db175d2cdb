"""What `generate` does around a forward pass."""

from collections.abc import Callable, Mapping
from typing import Any

import transformers
from torch import Tensor
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from pagemoe.checkpoint.internals.building import quiet
from pagemoe.checkpoint.internals.cache import cache_keyword


class NeverCompiled:
    """Mixed into a model, this stops `generate` from compiling it: the pager reads routing on the host."""

    def _valid_auto_compile_criteria(self, *args: Any, **kwargs: Any) -> bool:
        return False


def logits_processors(
    model: transformers.PreTrainedModel, prompt: Tensor, options: Mapping[str, Any]
) -> list[Callable[[Tensor, Tensor], Tensor]]:
    """What `model.generate(prompt, **options)` would apply to each token's scores, in order."""
    with quiet():
        config, _ = model._prepare_generation_config(transformers.GenerationConfig())
    vars(config).update(options)
    model._prepare_special_tokens(config, True, device=prompt.device)
    length = prompt.shape[1]
    config = model._prepare_generated_length(
        config, True, True, model_input_name="input_ids", input_ids_length=length, inputs_tensor=prompt
    )
    return list(model._get_logits_processor(config, length, encoder_input_ids=prompt, device=prompt.device))


def stale_cache_length(config: transformers.PreTrainedConfig) -> int | None:
    """The length at which `generate` computes a sequence again, since PhiMoE's rotary embedding changes there."""
    short = getattr(config, "original_max_position_embeddings", None)
    return short + 1 if short and config.model_type == "phimoe" else None


def causal_output(logits: Tensor, cache: Any) -> Any:
    return MoeCausalLMOutputWithPast(logits=logits, **cache_keyword(cache))
