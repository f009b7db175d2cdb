"""PEFT on a paged model. It sees only parameters, so it would neither freeze the experts nor adapt them."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from pagemoe.checkpoint import internals
from pagemoe.experts.module import experts_in
from pagemoe.loader.callers import callers
from pagemoe.models.paged import PagedModel
from pagemoe.pager.errors import PagemoeError


def notice_peft(model: PagedModel) -> None:
    """Call when the model's modules are listed, which PEFT does before it changes any."""
    for call in callers("peft.tuners.tuners_utils", "BaseTuner", ("inject_adapter",)):
        if call["model"] is model:
            _admit(model, call["self"].peft_config[call["adapter_name"]])
    for call in callers("peft.peft_model", "PeftModel", ("_setup_prompt_encoder",)):
        if call["self"].base_model is model:
            _admit(model, call["self"].peft_config[call["adapter_name"]])


def release(model: PagedModel) -> None:
    """After PEFT has unloaded its adapters. Merging them wrote to weights in a way that leaves no trace."""
    model.provenance.peft_configs.clear()
    for name, _ in model.named_parameters():
        model.provenance.pristine.pop(name, None)
    for module in experts_in(model):
        module.pages_in_state_dict = True


def save_adapter(model: PagedModel, stock_save: Callable[[Any], None], folder: Any) -> None:
    """transformers saves an adapter that its own `add_adapter` or `load_adapter` put in, and nothing else."""
    if not getattr(model, "_hf_peft_config_loaded", False):
        raise PagemoeError("this model is inside a PeftModel; save that, or what its merge_and_unload returns")
    stock_save(folder)


def _admit(model: PagedModel, config: Any) -> None:
    origin = model.provenance
    if any(config is known for known in origin.peft_configs):
        return
    if origin.lora is not None or origin.adapter is not None:
        raise PagemoeError("this model has adapters of its own; train those, or export it merged and give PEFT that")
    if (target := _expert_target(model, config)) is not None:
        raise PagemoeError(
            f'PEFT cannot adapt paged experts, such as {target}; use build_paged(trainable="lora") to train '
            "their adapters or build_paged(adapter=...) to apply saved ones, or target only other modules"
        )
    origin.peft_configs.append(config)  # first, since what follows lists the modules too
    if origin.run_folder is not None:  # the adapter is of no use on the run's own source
        config.base_model_name_or_path = str(origin.run_folder)
    for module in experts_in(model):
        module.anchor.requires_grad_(False)
        module.pages_in_state_dict = False  # PEFT saves by filtering a whole state dict
    model.pager.cache.freeze()
    model.pager.frozen_trunk = False  # no quantised weight trains now


def _expert_target(model: PagedModel, config: Any) -> str | None:
    """Something of the routed experts that `config` would adapt in the stock model."""
    from peft.tuners.tuners_utils import check_target_module_exists
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    if config.is_prompt_learning:
        return None
    stock, config = internals.build_skeleton(model.config, torch.float32), copy.deepcopy(config)
    convert_peft_config_for_transformers(config, stock, None)  # which turns `gate_proj` into a stacked parameter
    parameters = tuple(f".{name}" for name in getattr(config, "target_parameters", None) or ())
    for name, experts in internals.stock_experts(stock).items():
        if getattr(config, "target_modules", None) and check_target_module_exists(config, name):
            return name
        for own, _ in experts.named_parameters(prefix=name, recurse=False):
            if f".{own}".endswith(parameters):
                return own
    return None
