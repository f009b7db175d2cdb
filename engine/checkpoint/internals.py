"""Every use of transformers' internals. When a release of it breaks pagemoe, the repair belongs here."""

import copy
import inspect
import logging
import re
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, masking_utils
from transformers import core_model_loading as loading
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from pagemoe.checkpoint.towers import remove_towers, towers_of
from pagemoe.experts.maths import ExpertMaths, swiglu
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.header import Spec
from pagemoe.quant.formats import LayerFormat

Step = Callable[[list[Tensor]], list[Tensor]]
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


class Conversion(NamedTuple):
    """One of transformers' load-time operations, for a single expert, and its inverse."""

    load: Step
    store: Step


class Place(NamedTuple):
    """Where a checkpoint key goes in the model."""

    name: str
    pattern: str | None  # which input of a conversion it is; None if it is only renamed


@dataclass
class KeyRoute:
    """The checkpoint keys that make up one expert parameter."""

    parts: list[list[str]] = field(default_factory=list)  # gate, then up: each one fused key, or a key per expert
    operations: list[Any] = field(default_factory=list)

    @property
    def per_expert(self) -> bool:
        return any(isinstance(operation, loading.MergeModulelist) for operation in self.operations)


class NeverCompiled:
    """Mixed into a model, this stops `generate` from compiling it: the pager reads routing on the host."""

    def _valid_auto_compile_criteria(self, *args: Any, **kwargs: Any) -> bool:
        return False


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


def stock_experts(model: nn.Module) -> dict[str, Any]:
    """The modules that use the experts interface, by name."""
    return {name: m for name, m in model.named_modules() if hasattr(m, "is_transposed") and hasattr(m, "has_gate")}


def maths_of(stock: Any, lora_scale: float = 0.0, format: LayerFormat = None) -> ExpertMaths:
    activation = stock._apply_gate if stock.has_gate else stock.act_fn
    silu = type(getattr(stock, "act_fn", None)).__name__ in ("SiLU", "SiLUActivation")
    return ExpertMaths(
        first="gate_up_proj" if stock.has_gate else "up_proj",
        last="down_proj",
        activation=swiglu if silu and getattr(activation, "__name__", "") == "_default_apply_gate" else activation,
        transposed=stock.is_transposed,
        lora_scale=lora_scale,
    ).with_format(format)


_CHUNKED_DELTA_RULE = "torch_chunk_gated_delta_rule"
_delta_rule: ContextVar[Callable[..., Any] | None] = ContextVar("delta_rule", default=None)


def replace_chunked_delta_rule(module: nn.Module, rule: Callable[..., Any]) -> None:
    """If this is a gated delta net, have it call `rule(stock function, ...)` for several tokens.

    The function is a global of its family's file. So that gets a switch, which only this module's forward throws.
    """
    family = vars(sys.modules[type(module).__module__]) if type(module).__name__.endswith("GatedDeltaNet") else {}
    if _CHUNKED_DELTA_RULE not in family:
        return
    if getattr(family[_CHUNKED_DELTA_RULE], "func", None) is not _switched:
        stock = family[_CHUNKED_DELTA_RULE]
        family[_CHUNKED_DELTA_RULE] = update_wrapper(partial(_switched, stock), stock)
    module.forward = partial(_with_delta_rule, module, rule)


def _switched(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    rule = _delta_rule.get()
    return stock(*args, **kwargs) if rule is None else rule(stock, *args, **kwargs)


def _with_delta_rule(module: nn.Module, rule: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before = _delta_rule.set(rule)
    try:
        return type(module).forward(module, *args, **kwargs)
    finally:
        _delta_rule.reset(before)


def post_norm_of(stock: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    return stock._apply_post_expert_norm if getattr(stock, "has_post_expert_norm", False) else None


def places_of(skeleton: PreTrainedModel, keys: Iterable[str]) -> dict[str, Place]:
    """Where transformers would load each checkpoint key, in the order in which it takes them."""
    mapping, state = get_model_conversion_mapping(skeleton), skeleton.state_dict()
    renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
    places = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, skeleton.base_model_prefix, state)
        places[key] = Place(key, None) if name not in state and key in state else Place(name, pattern)
    return places


def route_keys(skeleton: PreTrainedModel, keys: Iterable[str], targets: Iterable[str]) -> dict[str, KeyRoute]:
    """Which checkpoint keys transformers would load into each of the parameters named in `targets`."""
    found: dict[str, dict[str | None, list[str]]] = {target: {} for target in targets}
    places = places_of(skeleton, keys)
    for key, (name, pattern) in places.items():
        if name in found:
            found[name].setdefault(pattern, []).append(key)
    converters = _converters(skeleton)
    routes = {target: _route(target, patterns, converters) for target, patterns in found.items()}
    return {target: route if route.parts else _unfused(skeleton, target, places) for target, route in routes.items()}


def _unfused(skeleton: PreTrainedModel, target: str, places: Mapping[str, Place]) -> KeyRoute:
    """Quantisers save each expert's projections as modules, even in a family that transformers knows only fused."""
    owner, _, leaf = target.rpartition(".")
    module = skeleton.get_submodule(owner)
    if module.is_transposed or module.has_bias or not getattr(module, "is_concatenated", True):
        return KeyRoute()
    names = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
    own = {key: place.name for key, place in places.items() if place.name.startswith(f"{owner}.")}
    parts = [[key for key, name in own.items() if name.endswith(f".{part}.weight")] for part in names]
    joins = [loading.MergeModulelist(dim=0), loading.Concatenate(dim=1)]
    return KeyRoute(parts, joins[: len(parts)]) if all(parts) else KeyRoute()


def share_of(skeleton: PreTrainedModel, pattern: str) -> tuple[int, int] | None:
    """Which of how many equal runs of an expert's rows a key is. None unless that is all that loading it does."""
    converter = next(c for c in _converters(skeleton) if pattern in c.source_patterns)
    steps = [(type(operation).__name__, getattr(operation, "dim", None)) for operation in converter.operations]
    if steps not in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
        return None
    return converter.source_patterns.index(pattern), len(converter.source_patterns)


def _converters(skeleton: PreTrainedModel) -> list[Any]:
    return [entry for entry in get_model_conversion_mapping(skeleton) if isinstance(entry, loading.WeightConverter)]


def _route(target: str, patterns: dict[str | None, list[str]], converters: list[Any]) -> KeyRoute:
    if set(patterns) <= {None}:
        return KeyRoute(list(patterns.values()))
    converter = next((c for c in converters if set(patterns) <= set(c.source_patterns)), None)
    if converter is None:
        names = " and ".join(keys[0] for keys in patterns.values())
        raise PagemoeError(f"the checkpoint holds {target} in two layouts at once: {names}")
    return KeyRoute([patterns[p] for p in converter.source_patterns if p in patterns], converter.operations)


def conversions_of(target: str, route: KeyRoute, stored: Spec, wanted: Spec) -> list[Conversion]:
    """What turns one expert's stored parts into its tensor. Empty if laying them end to end does."""
    steps, plain, count = [], True, len(route.parts)
    for operation in route.operations:
        kind, dim = type(operation).__name__, getattr(operation, "dim", 0)
        if kind == "MergeModulelist" and dim == 0:
            continue
        if kind == "Concatenate" and dim != 0:
            steps.append(Conversion(partial(_join, _inner(dim)), partial(_split, _inner(dim), count)))
            plain &= dim == 1
        elif kind == "Transpose" and 0 not in (operation.dim0, operation.dim1):
            if not (operation.check_dims and stored.shape == wanted.shape):
                flip = partial(_flip, _inner(operation.dim0), _inner(operation.dim1))
                steps.append(Conversion(flip, flip))
                plain = False
        elif kind == "Interleave" and dim != 0:
            steps.append(Conversion(partial(_weave, operation), partial(_weave, operation.reverse_op)))
            plain = False
        elif not ("Dequantize" in kind and count == 1 and stored.dtype.itemsize > 1):  # else it has nothing to do
            raise PagemoeError(f"{target} is stored in a layout that needs {kind}, which pagemoe does not support")
    return [] if plain else steps


def _inner(dim: int) -> int:
    return dim - 1 if dim > 0 else dim


def _join(dim: int, parts: list[Tensor]) -> list[Tensor]:
    return [torch.cat(parts, dim)]


def _split(dim: int, count: int, parts: list[Tensor]) -> list[Tensor]:
    return list(parts[0].chunk(count, dim))


def _flip(first: int, second: int, parts: list[Tensor]) -> list[Tensor]:
    return [part.transpose(first, second) for part in parts]


def _weave(operation: Any, parts: list[Tensor]) -> list[Tensor]:
    return [operation.convert({"part": part[None]}, ["part"], ["part"])["part"][0] for part in parts]


def strip_experts(model: nn.Module) -> None:
    """Remove the experts' parameters. Empty stand-ins stay, because `_init_weights` reaches for them."""
    for module in stock_experts(model).values():
        for name, parameter in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            setattr(module, name, torch.empty((0, *parameter.shape[1:]), device="cpu"))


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


def to_stored_names(skeleton: PreTrainedModel, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A state dict under the names and layout that `save_pretrained` gives it. Works on meta tensors."""
    return loading.revert_weight_conversion(skeleton, dict(state))


def imported_files(module: Path) -> list[Path]:
    """The files that a model's own code imports from beside it."""
    return [Path(name) for name in get_relative_import_files(module)]


def set_checkpointing(model: PreTrainedModel, function: Callable[..., Any]) -> None:
    if model.supports_gradient_checkpointing:
        model._set_gradient_checkpointing(enable=True, gradient_checkpointing_func=function)


def attention_of(model: Any) -> str:
    return model.config.get_text_config()._attn_implementation


def use_attention(model: nn.Module, name: str, attend: Callable[..., Any], mask: Callable[..., Any]) -> None:
    transformers.AttentionInterface.register(name, attend)
    transformers.AttentionMaskInterface.register(name, mask)
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            config._attn_implementation_internal = name


def branches_on_attention(model: nn.Module) -> bool:
    """Whether a module that attends also looks for a stock implementation by its name."""
    codes = (inspect.unwrap(kind.forward).__code__ for kind in {type(module) for module in model.modules()})
    constants = (c for code in codes if "_attn_implementation" in code.co_names for c in code.co_consts)
    return any(name in (c if isinstance(c, tuple) else (c,)) for c in constants for name in ("sdpa", "eager"))


def stock_attention(module: nn.Module, *, eager: bool) -> Callable[..., Any]:
    if not eager:
        return sdpa_attention_forward
    return inspect.unwrap(type(module).forward).__globals__["eager_attention_forward"]


def stock_mask(*, eager: bool) -> Callable[..., Any]:
    return masking_utils.eager_mask if eager else masking_utils.sdpa_mask


def is_plain_causal(mask: Mapping[str, Any]) -> bool:
    """Whether these arguments of a mask function ask for a square's lower triangle."""
    padding, length = mask.get("attention_mask"), mask["kv_length"]
    if not mask.get("allow_is_causal_skip") or mask["q_length"] != length or mask.get("q_offset"):
        return False
    return length <= (mask.get("local_size") or length) and (padding is None or bool(padding[:, :length].all()))


def wants_attention_weights(module: Any, options: Mapping[str, Any]) -> bool:
    return bool(options.get("output_attentions") or getattr(getattr(module, "config", None), "output_attentions", 0))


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


def cache_in(arguments: Mapping[str, Any]) -> Any:
    """The KV cache among a forward pass's keyword arguments, whose name depends on the release."""
    return next((arguments[k] for k in ("cache", "past_key_values") if arguments.get(k) is not None), None)


def cache_length(cache: Any) -> int:
    return 0 if cache is None else int(cache.get_seq_length())


def plain_cache_layers(cache: Any) -> list[Any] | None:
    """The layers of a KV cache that has begun and only ever grows. Each has `keys` and `values`."""
    if type(cache) is not DynamicCache or cache.offloading or not cache.get_seq_length():
        return None
    return cache.layers if all(type(layer) is DynamicLayer and layer.is_initialized for layer in cache.layers) else None


def cache_argument(names: Container[str]) -> str:
    """Which of a module's arguments takes the KV cache."""
    return next((name for name in ("cache", "cache_params") if name in names), "past_key_values")


def new_cache(model: PreTrainedModel) -> Any:
    return DynamicCache(config=model.config)


def grows_by_itself(cache: Any) -> bool:
    """Whether this is the kind of cache that a model makes when it is given none."""
    return cache is None or (type(cache) is DynamicCache and not cache.offloading)


def can_be_cut(layer: Any) -> bool:
    """Whether a cache's layer can stand for any start of its tokens. One that keeps nothing can."""
    return type(layer) is DynamicLayer or not cache_layer_bytes(layer)


def is_plain_window(layer: Any) -> bool:
    return type(layer) is DynamicSlidingWindowLayer and not getattr(layer, "record_past", False)


def window_of(layer: Any) -> int:
    """The tokens that a cache's layer keeps, if that is all it keeps; or 0."""
    return layer.sliding_window - 1 if type(layer) is DynamicSlidingWindowLayer else 0


def keeps_no_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is None


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def cache_layer_bytes(layer: Any) -> int:
    return sum(tensor.nbytes for tensor in _tensors_in(vars(layer)) if tensor.dim())


def copy_cache_layer(layer: Any) -> Any:
    """It shares no memory, and holds no more than its tensors show."""
    clones = {id(tensor): tensor.clone() for tensor in _tensors_in(vars(layer))}
    return copy.deepcopy(layer, clones)


def uncuttable_layers(cache: Any, known: Container[int] = ()) -> dict[int, Any]:
    """Copies of them by place, but for those that are `known`."""
    return {i: copy_cache_layer(x) for i, x in enumerate(cache.layers) if i not in known and not can_be_cut(x)}


def compact_cache_layer(layer: Any) -> None:
    layer.keys, layer.values = layer.keys.clone(), layer.values.clone()


@contextmanager
def window_snapshots(layer: Any, counts: list[int]) -> Iterator[list[Any]]:
    """Gives, once the block has added tokens to a sliding layer, that layer as it was after each count of them."""
    taken: list[Any] = []

    def update(keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        del layer.update
        for count in counts:
            taken.append(copy.copy(layer))
            taken[-1].update(keys[..., :count, :], values[..., :count, :])
            compact_cache_layer(taken[-1])
        return layer.update(keys, values, *args, **kwargs)

    if counts:
        layer.update = update
    try:
        yield taken
    finally:
        vars(layer).pop("update", None)


def cache_prefix(cache: Any, length: int, others: Mapping[int, Any], *, own: bool = False) -> Any:
    """A cache's first tokens, as a new cache. `others` has the layers that cannot be cut, as they were at that length.

    The rest share memory, which is never overwritten, unless `own`.
    """
    prefix = copy.copy(cache)
    prefix.layers = [copy_cache_layer(others[i]) if i in others else copy.copy(x) for i, x in enumerate(cache.layers)]
    for place, layer in enumerate(prefix.layers):
        if type(layer) is DynamicLayer and layer.is_initialized:
            parts = (tensor[..., :length, :] for tensor in (layer.keys, layer.values))
            layer.keys, layer.values = (part.clone() if own else part for part in parts)
        elif place not in others:
            prefix.layers[place] = copy_cache_layer(layer)
    return prefix


def cache_keyword(cache: Any, given: Mapping[str, Any] = {}) -> dict[str, Any]:
    """The KV cache under the name that it has in `given`, or else under this release's name for it."""
    usual = "cache" if "cache" in MoeCausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
    return {next((name for name in ("cache", "past_key_values") if name in given), usual): cache}


def causal_output(logits: Tensor, cache: Any) -> Any:
    return MoeCausalLMOutputWithPast(logits=logits, **cache_keyword(cache))
