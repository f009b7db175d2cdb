"""What a published checkpoint declares of its quantisation. A scheme that cannot be read is refused by name."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from pagemoe.pager.errors import PagemoeError
from pagemoe.quant.formats import BlockFp8, Format, Int8, Mxfp4, is_block
from pagemoe.quant.grouped import GroupedInt, Nvfp4

WHOLE_ROW = 1 << 20  # the size of a group that has no end
# Some tools write their settings to a file of their own, and not into config.json.
SETTINGS_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_LAYOUTS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision", "dense")
_LAYOUTS_OF_FLOATS = ("nvfp4-pack-quantized", "mxfp4-pack-quantized")
_MODELOPT = ("NVFP4", "W4A16_NVFP4")
_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")


class Integers(NamedTuple):
    bits: int
    group: int


@dataclass(frozen=True)
class Scheme:
    """The tensors themselves show which modules are quantised, and most of how."""

    method: str
    usual: Format  # what the experts will probably be, for a plan that has no headers to read
    blocks: tuple[tuple[int, int], ...] = ()  # of FP8 scales
    integers: tuple[Integers, ...] = ()
    zero_offset: int = 0  # GPTQ's first layout stores each zero less one
    scattered: bool = False  # GPTQ's groups are in the order of the activations' sizes, not of the columns


class _Unsupported(Exception):
    pass


def take_scheme(config: PreTrainedConfig) -> Scheme | None:
    """The declaration is removed, so that transformers builds a dense model."""
    found = None
    for holder in (config, config.get_text_config()):
        for name in ("compression_config", "quantization_config"):
            if settings := vars(holder).pop(name, None):
                found = scheme_of(config.model_type, settings)
    return found


def scheme_of(family: str, settings: Any) -> Scheme:
    if not isinstance(settings, dict):
        settings = {"quant_method": settings}
    method = settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else "an unnamed scheme")
    readers = {"mxfp4": _mxfp4, "fp8": _fp8, "gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed}
    try:
        if str(method).startswith("modelopt"):
            return _modelopt(settings.get("quantization") or settings)
        if str(method).lower() in readers:
            return readers[method.lower()](settings)
    except _Unsupported as error:
        method = f"{method} {error}"
    except (AttributeError, KeyError, TypeError) as error:
        method = f"{method} with settings that are not valid ({error!r})"
    raise PagemoeError(
        f"this {family} checkpoint is quantised with {method!s:.120}, which is not supported; use a dense, GGUF, "
        "compressed-tensors, GPTQ, AWQ, NVFP4, MXFP4 or FP8 one"
    )


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise _Unsupported(otherwise)


def _mxfp4(settings: dict[str, Any]) -> Scheme:
    return Scheme("mxfp4", Mxfp4())


def _fp8(settings: dict[str, Any]) -> Scheme:
    block = settings.get("weight_block_size")
    _require(block is None or is_block(block), f"with blocks of {block}")
    rows, columns = block or (1, WHOLE_ROW)
    return Scheme("fp8", BlockFp8((rows, columns)), ((rows, columns),) if block else ())


def _integers(bits: Any, group: Any, widths: tuple[int, ...] = (4, 8)) -> Integers:
    _require(bits in widths, f"of {bits} bits")
    _require(group in (None, -1) or (type(group) is int and 0 < group <= WHOLE_ROW), f"with groups of {group}")
    return Integers(int(bits), WHOLE_ROW if group in (None, -1) else group)


def _gptq(settings: dict[str, Any]) -> Scheme:
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    _require(layout in ("gptq", "gptq_v2") and not settings.get("is_marlin_format"), f"in the {layout} layout")
    for name in ("adapter", "rotation"):
        _require(not settings.get(name), f"with {name} settings")
    _require(settings.get("pack_dtype", "int32") == "int32", f"packed in {settings.get('pack_dtype')}")
    bits, group = settings.get("bits"), settings.get("group_size", 128)
    every: list[dict[str, Any]] = [{}, *filter(None, (settings.get("dynamic") or {}).values())]
    integers = [_integers(own.get("bits", bits), own.get("group_size", group)) for own in every]
    ordered = settings.get("static_groups") or all(each.group == WHOLE_ROW for each in integers)
    return Scheme(
        "gptq",
        GroupedInt((1, integers[0].group), integers[0].bits, has_zeros=True),
        integers=tuple(dict.fromkeys(integers)),
        zero_offset=int(layout == "gptq"),
        scattered=not ordered and any(own.get("desc_act") for own in (settings, *every)),
    )


def _awq(settings: dict[str, Any]) -> Scheme:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    _require(layout == "gemm", f"in the {layout} layout")
    _require(settings.get("backend") != "llm-awq", "in the llm-awq layout")
    _require(settings.get("zero_point", True), "without zero points")
    bits = settings.get("bits", settings.get("w_bit", 4))
    integers = _integers(bits, settings.get("group_size", settings.get("q_group_size", 128)), (4,))
    return Scheme("awq", GroupedInt((1, integers.group), has_zeros=True), integers=(integers,))


def _compressed(settings: dict[str, Any]) -> Scheme:
    _require(not settings.get("transform_config"), "with transforms")
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    _require(sparsity == "dense", f"with {sparsity} sparsity")
    groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    for layout in filter(None, (holder.get("format") for holder in (settings, *groups))):
        _require(layout in (*_LAYOUTS, *_LAYOUTS_OF_FLOATS), f"in the {layout} layout")
    _require(groups, "without config_groups")
    formats = [_compressed_format(group["weights"], group.get("format") or settings.get("format")) for group in groups]
    return Scheme(
        "compressed-tensors",
        min(formats, key=lambda format: format.unit.nbytes),  # the experts are what is made smallest
        tuple(format.block for format in formats if isinstance(format, BlockFp8)),
        tuple(Integers(format.bits, format.block[1]) for format in formats if isinstance(format, GroupedInt)),
    )


def _compressed_format(weights: dict[str, Any], layout: str | None) -> Format:
    kind, bits, group = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("group_size")
    if kind == "int":
        _require(weights.get("strategy") != "block", "of integers in blocks")
        integers, symmetric = _integers(bits, group), weights.get("symmetric", True)
        if layout in ("int-quantized", "naive-quantized"):
            _require(integers == (8, WHOLE_ROW) and symmetric, f"{layout} with groups, zero points or fewer bits")
            return Int8()
        return GroupedInt((1, integers.group), integers.bits, torch.bfloat16, not symmetric)
    _require(kind == "float" and bits in (4, 8), f"of {bits}-bit {kind}")
    if bits == 4:
        _require(group in (16, 32), f"of FP4 in groups of {group}")
        return Nvfp4() if group == 16 else Mxfp4()
    block = weights.get("block_structure") or [1, _integers(bits, group).group]
    _require(is_block(block), f"with blocks of {block}")
    return BlockFp8(tuple(block))


def _modelopt(settings: dict[str, Any]) -> Scheme:
    layers = (settings.get("quantized_layers") or {}).values()
    kinds = {layer["quant_algo"] for layer in layers} | {settings.get("quant_algo")} - {"MIXED_PRECISION"}
    for kind in kinds:
        _require(kind in (*_MODELOPT, *_MODELOPT_FP8), str(kind))
    _require(settings.get("group_size") in (None, 16), f"with groups of {settings.get('group_size')}")
    return Scheme("modelopt", BlockFp8((1, WHOLE_ROW)) if kinds and kinds <= set(_MODELOPT_FP8) else Nvfp4())
