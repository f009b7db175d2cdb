"""Building a stock model without its experts, on the meta device or from a checkpoint's tensors."""

import copy
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_relative_import_files

from pagemoe.checkpoint.internals.experts import strip_experts
from pagemoe.checkpoint.towers import remove_towers, towers_of
from pagemoe.pager.errors import PagemoeError

_KERNEL_ADVICE = re.compile("reference PyTorch implementation|fast path is not available|use_mamba_kernels")
# Projections that every family calls as modules. Some read the weights of the others directly. Routers, and the small
# projections that set a recurrence's decay and step, keep their type: they are few bytes, and errors there compound.
CALLED_PROJECTIONS = {
    *("q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "output_gate"),  # attention
    *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"),  # latent attention
    *("in_proj_qkv", "in_proj_z", "in_proj_qkvz", "in_proj", "out_proj"),  # delta nets, Mamba, short convolutions
    *("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3", "input_linear", "output_linear"),  # dense MLPs
    *("fc1_latent_proj", "fc2_latent_proj"),  # around latent experts
}


@contextmanager
def quiet() -> Iterator[None]:
    """Hide transformers' load report and progress bars. What matters in them is raised as an error."""
    log = transformers.utils.logging
    level, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    hook = (
        log.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True})) if bars else None
    )
    try:
        yield
    finally:
        log.set_verbosity(level)
        if bars:
            log.set_tqdm_hook(hook)


def _not_about_optional_kernels(record: logging.LogRecord) -> bool:
    return not _KERNEL_ADVICE.search(str(record.msg))


def hide_kernel_advice(stock: type) -> None:
    """transformers tells users to install GPU kernels for delta nets, Mamba and convolutions. We have our own."""
    for name in ("transformers.integrations.hub_kernels", stock.__module__):
        logging.getLogger(name).addFilter(_not_about_optional_kernels)


def build_skeleton(config: PreTrainedConfig, dtype: torch.dtype, *, towers: bool = False) -> Any:
    """The stock model on the meta device. A vision-language model is left with only what text needs."""
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        model = _on_meta(transformers.AutoModelForCausalLM, config, dtype)
    elif type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
        model = build_whole_skeleton(config, dtype)
    else:
        raise PagemoeError(f"{config.model_type} is not a causal language model")
    hide_kernel_advice(type(model))
    if not towers:
        remove_towers(model)
    return model


def build_whole_skeleton(config: PreTrainedConfig, dtype: torch.dtype = torch.float32) -> Any:
    """A vision-language model in the class that it was published in."""
    return _on_meta(transformers.AutoModelForImageTextToText, config, dtype)


def _on_meta(auto: Any, config: PreTrainedConfig, dtype: torch.dtype) -> Any:
    try:
        with torch.device("meta"), quiet():
            return auto.from_config(copy.deepcopy(config), dtype=dtype)
    except Exception as error:  # a config's values reach arbitrary model code
        raise PagemoeError(f"transformers cannot build {config.model_type} from this config: {error}") from error


def load_trunk(skeleton: PreTrainedModel, tensors: Mapping[str, Any], dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
    """The stock model without experts, and transformers' report. `tensors` are read by indexing with `...`."""
    stock = type(skeleton)

    def construct(_: type, *args: Any, **kwargs: Any) -> Any:
        model = stock(*args, **kwargs)
        if towers_of(skeleton):
            remove_towers(model)
        strip_experts(model)
        return model

    loader: Any = type(stock.__name__, (stock,), {"__new__": construct, "__module__": stock.__module__})
    with quiet():
        return loader.from_pretrained(
            None,
            config=skeleton.config,
            state_dict=dict(tensors),
            dtype=dtype,
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )


def random_trunk(skeleton: PreTrainedModel, dtype: torch.dtype) -> Any:
    """The stock model without experts, initialised as transformers does, from torch's global generator."""
    return load_trunk(skeleton, {}, dtype)[0]


def imported_files(module: Path) -> list[Path]:
    """The files that a model's own code imports from beside it."""
    return [Path(name) for name in get_relative_import_files(module)]


def set_checkpointing(model: PreTrainedModel, function: Callable[..., Any]) -> None:
    if model.supports_gradient_checkpointing:
        model._set_gradient_checkpointing(enable=True, gradient_checkpointing_func=function)
