"""Published quantised checkpoints, read in place: which tensors make a matrix, and in which format."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import EllipsisType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.origins import Assembly
from pagemoe.pager.reader import StoredTensor
from pagemoe.quant import repacking
from pagemoe.quant.codes import GROUP
from pagemoe.quant.formats import BlockFp8, Format, Int8, Mxfp4
from pagemoe.quant.grouped import GroupedInt, Nvfp4
from pagemoe.quant.schemes import WHOLE_ROW, Integers, Scheme

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_WORDS, _BYTES, _E4M3 = (torch.int32,), (torch.uint8,), (torch.float8_e4m3fn,)
# How another runtime would round activations and the KV cache. pagemoe keeps both in the model's dtype.
_OF_ACTIVATIONS = re.compile(
    r".*[._](input_(global_)?scale|input_zero_point|activation_scale|[kvq]_(scale|zero_point))"
)


@dataclass(frozen=True)
class Quantised:
    """Poses as the dense tensor that some of a checkpoint's tensors stand for: a matrix, or one for each expert."""

    format: Format
    parts: tuple[Assembly, ...]  # each of the format's tensors, then each column's group if those are `scattered`
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    transposed: bool = False  # the dense tensor is [in, out]

    @property
    def scattered(self) -> bool:
        return len(self.parts) > len(self.format.suffixes)

    @property
    def sources(self) -> tuple[StoredTensor, ...]:
        return tuple(source for part in self.parts for source in part.parts)

    def item(self, expert: int) -> "Quantised":
        parts = (Assembly(tuple(source.item(expert) for source in part.parts), part.convert) for part in self.parts)
        return replace(self, parts=tuple(parts), shape=self.shape[1:])

    def tensors(self, stored: list[Tensor] | None = None) -> list[Tensor]:
        """The values of `parts`, given those of `sources`."""
        values = iter([source[...] for source in self.sources] if stored is None else stored)
        read = [[next(values) for _ in part.parts] for part in self.parts]
        return [part.convert(own) if part.convert else own[0] for part, own in zip(self.parts, read, strict=True)]

    def dense(self, stored: list[Tensor] | None = None) -> Tensor:
        tensors = self.tensors(stored)
        groups = {"groups": _checked_groups(self, tensors.pop(), tensors[1])} if self.scattered else {}
        matrix = self.format.dequantise(*tensors, **groups)
        return matrix.T if self.transposed else matrix

    def __getitem__(self, _: EllipsisType) -> Tensor:
        return self.dense() if len(self.shape) == 2 else torch.stack([self.item(e)[...] for e in range(self.shape[0])])


def _checked_groups(matrix: Quantised, groups: Tensor, scales: Tensor) -> Tensor:
    if groups.min() < 0 or groups.max() >= scales.shape[1]:
        raise PagemoeError(f"{matrix.sources[-1].name} names a group that has no scale")
    return groups


def dense_view(tensors: Mapping[str, StoredTensor], scheme: Scheme | None) -> dict[str, StoredTensor | Quantised]:
    """The checkpoint with each quantised matrix under the one name that a dense checkpoint would use."""
    view = dict[str, StoredTensor | Quantised](tensors) if scheme is None else _Reader(tensors, scheme).view()
    for key, left in view.items():
        is_packed = key.endswith((".qweight", "_packed")) or (
            key.endswith("weight") and not left.dtype.is_floating_point
        )
        if is_packed or (left.dtype.itemsize == 1 and (left.dtype.is_floating_point or key.endswith("_blocks"))):
            raise PagemoeError(f"{key} is {left.dtype}, but config.json declares no quantisation that covers it")
    return view


class _Reader:
    def __init__(self, tensors: Mapping[str, StoredTensor], scheme: Scheme) -> None:
        self._left, self._scheme = dict(tensors), scheme
        self._columns: dict[tuple[Any, ...], int] = {}

    def view(self) -> dict[str, StoredTensor | Quantised]:
        found: dict[str, StoredTensor | Quantised] = {}
        for key in list(self._left):
            if key in self._left and (kind := self._kind_of(key, self._left[key])):
                name, read = kind
                data = self._left.pop(key)
                if len(data.shape) < 2 or name in self._left:
                    self._refuse(data, f"it is not a matrix, or {name} is there too")
                found[name] = read(name, data)
        return {key: tensor for key, tensor in self._left.items() if not _OF_ACTIVATIONS.fullmatch(key)} | found

    def _kind_of(self, key: str, tensor: StoredTensor) -> tuple[str, Callable[[str, StoredTensor], Quantised]] | None:
        """If `key` holds a matrix's levels: the dense tensor's name, and what finds the rest."""
        method = self._scheme.method
        if method == "mxfp4":
            return (key.removesuffix("_blocks"), self._gpt_oss) if key.endswith("_blocks") else None
        if method in ("gptq", "awq"):
            return (key.removesuffix("qweight") + "weight", self._transposed) if key.endswith(".qweight") else None
        if "scale" in key.rpartition(".")[2]:
            return None
        if tensor.dtype in _E4M3:
            return key, self._fp8
        if method == "compressed-tensors" and key.endswith("_packed"):
            return key.removesuffix("_packed"), self._packed if tensor.dtype in _WORDS else self._fp4
        if key.endswith("weight") and (method, tensor.dtype) == ("compressed-tensors", torch.int8):
            return key, self._int8
        return (
            (key, self._fp4) if key.endswith("weight") and (method, tensor.dtype) == ("modelopt", torch.uint8) else None
        )

    def _gpt_oss(self, name: str, blocks: StoredTensor) -> Quantised:
        if len(blocks.shape) != 4 or blocks.shape[3] != GROUP // 2 or blocks.dtype != torch.uint8:
            self._refuse(blocks, "MXFP4 is uint8 of shape [experts, out, in / 32, 16]")
        experts, rows, groups, _ = blocks.shape
        scales = self._take(blocks, name + "_scales", _BYTES, blocks.shape[:3])
        data = replace(blocks, shape=(experts, rows, groups * GROUP // 2))
        return Quantised(Mxfp4(), (_plain(data), _plain(scales)), (experts, groups * GROUP, rows), transposed=True)

    def _fp8(self, name: str, data: StoredTensor) -> Quantised:
        names = [name + "_scale_inv", name + "_scale", name.removesuffix("weight") + "scale"]
        key = next((key for key in names if key in self._left), names[self._scheme.method != "fp8"])
        shape, kinds = getattr(self._left.get(key), "shape", None), (*_FLOATS, torch.float8_e8m0fnu)
        for format in map(BlockFp8, self._scheme.blocks):
            grid = (*data.shape[:-2], *format.specs(*data.shape[-2:])[1].shape)
            if shape == grid or self._scheme.method == "fp8":
                return Quantised(format, (_plain(data), _plain(self._take(data, key, kinds, grid))), data.shape)
        return Quantised(BlockFp8((1, WHOLE_ROW)), (_plain(data), self._for_each_row(data, key)), data.shape)

    def _int8(self, name: str, data: StoredTensor) -> Quantised:
        return Quantised(Int8(), (_plain(data), self._for_each_row(data, name + "_scale")), data.shape)

    def _fp4(self, name: str, data: StoredTensor) -> Quantised:
        shape = (*data.shape[:-1], 2 * data.shape[-1])
        if data.dtype != torch.uint8 or shape[-1] % 16:
            self._refuse(data, "FP4 is uint8, in whole groups")
        if data.name != name and name + "_global_scale" not in self._left and shape[-1] % GROUP == 0:
            scales = self._take(data, name + "_scale", _BYTES, (*shape[:-1], shape[-1] // GROUP))
            return Quantised(Mxfp4(), (_plain(data), _plain(scales)), shape)
        scales = self._take(data, name + "_scale", _E4M3, (*shape[:-1], shape[-1] // 16))
        divides = self._scheme.method == "compressed-tensors"
        factors = self._for_each_row(data, name + ("_global_scale" if divides else "_scale_2"), inverse=divides)
        return Quantised(Nvfp4(), (_plain(data), _plain(scales), factors), shape)

    def _packed(self, name: str, data: StoredTensor) -> Quantised:
        """compressed-tensors' integers."""
        *stack, rows, words = data.shape
        scales, size = self._take(data, name + "_scale", _FLOATS), self._left.pop(name + "_shape", None)
        groups = scales.shape[-1] if scales.shape[:-1] == data.shape[:-1] else 0
        fitting = [each for each in set(self._scheme.integers) if -(-words * 32 // each.bits // each.group) == groups]
        if len({each.bits for each in fitting}) > 1 and size is not None:
            fitting = [each for each in fitting if words * 32 // each.bits == self._columns_in(size, data)]
        if not fitting:
            self._refuse(scales, "that fits none of the declared groups")
        (bits, group), parts = min(fitting), [_plain(data), _plain(scales)]
        if has_zeros := name + "_zero_point" in self._left:
            zeros = self._take(data, name + "_zero_point", _WORDS, (*stack, -(-rows * bits // 32), groups))
            parts.append(Assembly((zeros,), partial(repacking.compressed_zeros, bits, rows)))
        if name + "_g_idx" in self._left:
            parts.append(_plain(self._take(data, name + "_g_idx", _WORDS, (*stack, words * 32 // bits))))
        format = GroupedInt((1, group), bits, scales.dtype, has_zeros)
        return Quantised(format, tuple(parts), (*stack, rows, words * 32 // bits), scales.dtype)

    def _transposed(self, name: str, data: StoredTensor) -> Quantised:
        """GPTQ and AWQ."""
        stem, is_awq = name.removesuffix("weight"), self._scheme.method == "awq"
        scales, zeros = self._take(data, stem + "scales", _FLOATS), self._take(data, stem + "qzeros", _WORDS)
        for integers in self._scheme.integers if len(scales.shape) == 2 and data.dtype in _WORDS else ():
            (groups, rows), per_word = scales.shape, 32 // integers.bits
            columns = data.shape[0] * (1 if is_awq else per_word)
            width = rows // per_word if is_awq else rows
            sizes = data.shape[1:], zeros.shape, groups, rows % per_word, columns % per_word
            if sizes == ((width,), (groups, rows // per_word), -(-columns // integers.group), 0, 0):
                levels, zero_points, *order = self._repacked(integers, data, zeros, columns)
                parts = (levels, Assembly((scales,), repacking.transposed), zero_points, *order)
                format = GroupedInt((1, integers.group), integers.bits, scales.dtype, has_zeros=True)
                return Quantised(format, parts, (rows, columns), scales.dtype)
        self._refuse(data, f"it does not fit {scales.name} {list(scales.shape)}, its zeros and the declared groups")

    def _repacked(self, integers: Integers, data: StoredTensor, zeros: StoredTensor, columns: int) -> list[Assembly]:
        if self._scheme.method == "awq":
            return [Assembly((data,), repacking.awq_levels), Assembly((zeros,), repacking.awq_zeros)]
        key, scattered = data.name.removesuffix("qweight") + "g_idx", self._scheme.scattered
        order = [self._take(data, key, _WORDS, (columns,))] if scattered or key in self._left else []
        zero_points = Assembly((zeros,), partial(repacking.gptq_zeros, integers.bits, self._scheme.zero_offset))
        if scattered:
            return [Assembly((data,), repacking.transposed), zero_points, _plain(order[0])]
        return [Assembly((data, *order), partial(repacking.gptq_levels, key, integers.group)), zero_points]

    def _for_each_row(self, data: StoredTensor, key: str, *, inverse: bool = False) -> Assembly:
        scales, (*stack, rows, _) = self._take(data, key, _FLOATS), data.shape
        own = scales.shape[len(stack) :]
        if scales.shape[: len(stack)] != tuple(stack) or not (math.prod(own) == 1 or own in ((rows,), (rows, 1))):
            self._refuse(scales, f"{data.name} needs one scale, or one for each row or declared block")
        return Assembly((scales,), partial(repacking.for_each_row, rows, inverse=inverse))

    def _columns_in(self, size: StoredTensor, data: StoredTensor) -> int:
        """One read serves all the matrices of a kind, since on the hub it is a request."""
        kind = (re.sub(r"\d+", "", data.name), data.shape)
        if kind not in self._columns:
            width = size.dtype.itemsize
            self._columns[kind] = int(np.frombuffer(size.file.read(size.offset, size.nbytes), f"<i{width}")[-1])
        return self._columns[kind]

    def _take(
        self, data: StoredTensor, key: str, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...] | None = None
    ) -> StoredTensor:
        if key not in self._left:
            raise PagemoeError(f"{data.name} is quantised, but the checkpoint is missing {key}")
        found = self._left.pop(key)
        if found.dtype not in dtypes or shape not in (None, found.shape):
            self._refuse(found, f"{dtypes[0]}{'' if shape is None else f' {list(shape)}'} is needed")
        return found

    def _refuse(self, tensor: StoredTensor, reason: str) -> NoReturn:
        raise PagemoeError(f"{tensor.name} is {tensor.dtype} {list(tensor.shape)}, but {reason}")


def _plain(tensor: StoredTensor) -> Assembly:
    return Assembly((tensor,))
