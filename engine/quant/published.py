"""Published quantised checkpoints, read in place: MXFP4 (gpt-oss) and block FP8 (DeepSeek, Qwen)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any

import torch
from transformers import PreTrainedConfig

from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.reader import StoredTensor
from pagemoe.quant.codes import GROUP
from pagemoe.quant.formats import BlockFp8, Format, Mxfp4, is_block

_FP8_SCALES, _MX_BLOCKS, _MX_SCALES = "_scale_inv", "_blocks", "_scales"


@dataclass(frozen=True)
class Quantised:
    """Poses as the dense tensor that a checkpoint's data and scales stand for."""

    data: StoredTensor
    scales: StoredTensor
    format: Format
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16

    def __getitem__(self, _: EllipsisType) -> torch.Tensor:
        """Only the trunk is ever read this way."""
        if len(self.shape) != 2:
            raise PagemoeError(f"{self.data.name} is quantised but is not a matrix, which is not supported")
        return self.format.dequantise(self.data[...], self.scales[...])


def take_scheme(config: PreTrainedConfig) -> Format | None:
    """The format that a config declares. The declaration is removed, so that transformers builds a dense model."""
    found = None
    for holder in (config, config.get_text_config()):
        if scheme := vars(holder).pop("quantization_config", None):
            found = _format_of(config.model_type, scheme)
    return found


def _format_of(family: str, scheme: Any) -> Format:
    method = scheme.get("quant_method", "an unnamed scheme") if isinstance(scheme, dict) else scheme
    if method == "mxfp4":
        return Mxfp4()
    if method == "fp8":
        block: Any = scheme.get("weight_block_size")
        if not is_block(block):
            method = f"fp8 with blocks of {block}" if block else "fp8 without a weight_block_size"
        elif scheme.get("activation_scheme") == "static":
            method = "fp8 with static activation scales"
        else:
            return BlockFp8(tuple(block))
    raise PagemoeError(
        f"this {family} checkpoint is quantised with {method!s:.80}, which is not supported; use a dense, MXFP4 or "
        "block-FP8 one, and `pagemoe build --quant` if it must be smaller"
    )


def dense_view(tensors: Mapping[str, StoredTensor], format: Format | None) -> dict[str, StoredTensor | Quantised]:
    """The checkpoint with each pair of data and scales under the one name that a dense checkpoint would use."""
    view: dict[str, StoredTensor | Quantised] = dict(tensors)
    for key, tensor in tensors.items():
        if isinstance(format, Mxfp4) and key.endswith(_MX_BLOCKS):
            name = key.removesuffix(_MX_BLOCKS)
            del view[key]
            view[name] = _mxfp4(tensor, _take_scales(view, key, name + _MX_SCALES), format)
        elif isinstance(format, BlockFp8) and tensor.dtype == torch.float8_e4m3fn:
            view[key] = _fp8(tensor, _take_scales(view, key, key + _FP8_SCALES), format)
    for key, left in view.items():
        if left.dtype.itemsize == 1 and (left.dtype.is_floating_point or key.endswith(("weight", _MX_BLOCKS))):
            raise PagemoeError(f"{key} is {left.dtype}, but config.json declares no quantisation that covers it")
    return view


def _take_scales(view: dict[str, Any], key: str, name: str) -> StoredTensor:
    if name not in view:
        raise PagemoeError(f"{key} is quantised, but the checkpoint is missing its scales, {name}")
    return view.pop(name)


def _mxfp4(blocks: StoredTensor, scales: StoredTensor, format: Format) -> Quantised:
    if len(blocks.shape) != 4 or blocks.shape[3] != GROUP // 2 or blocks.dtype != torch.uint8:
        raise PagemoeError(f"{blocks.name} is not MXFP4: it should be uint8 of shape [experts, out, in / 32, 16]")
    _check_scales(scales, blocks.shape[:3], scales.dtype == torch.uint8)
    experts, rows, groups, _ = blocks.shape
    data = replace(blocks, shape=(experts, rows, groups * GROUP // 2))
    return Quantised(data, scales, format, (experts, groups * GROUP, rows))  # gpt-oss keeps dense experts transposed


def _fp8(data: StoredTensor, scales: StoredTensor, format: Format) -> Quantised:
    if len(data.shape) < 2:
        raise PagemoeError(f"{data.name} is FP8 but is not a matrix, which is not supported")
    _check_scales(scales, (*data.shape[:-2], *format.specs(*data.shape[-2:])[1].shape), scales.dtype.is_floating_point)
    return Quantised(data, scales, format, data.shape)


def _check_scales(scales: StoredTensor, shape: tuple[int, ...], right_type: bool) -> None:
    if scales.shape != shape or not right_type:
        raise PagemoeError(f"{scales.name} is {scales.dtype} {list(scales.shape)}, but {list(shape)} scales are needed")
