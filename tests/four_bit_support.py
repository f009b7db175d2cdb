"""Checkpoints in each published scheme. A writer returns a matrix's stored tensors, and the weights they stand for."""

import json
import re
import shutil
from functools import partial

import numpy as np
import torch
from published_support import edit_config, edit_tensors, tensors_of
from quant_support import E2M1

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def words(levels, bits=4):
    """Along the last axis, from the lowest bits."""
    runs = levels.numpy().astype(np.uint32).reshape(*levels.shape[:-1], -1, 32 // bits)
    return torch.from_numpy((runs << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32).view(np.int32))


def integers(shape, bits, group, dtype, *, symmetric=False, scattered=False):
    """Random levels, scales, zeros, each column's group, and the weights."""
    group = group or shape[1]
    grid, groups = (shape[0], -(-shape[1] // group)), torch.arange(shape[1]) // group
    groups = groups[torch.randperm(shape[1])] if scattered else groups
    levels, scales = torch.randint(2**bits, shape), ((0.5 + torch.rand(grid)) / 2 ** (bits + 3)).to(dtype)
    zeros = torch.full(grid, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, grid)
    return levels, scales, zeros, groups.int(), (levels - zeros[:, groups]) * scales[:, groups].float()


def compressed(shape, bits=4, group=32, dtype=torch.bfloat16, **kind):
    levels, scales, zeros, groups, dense = integers(shape, bits, group, dtype, **kind)
    stored = {"weight_packed": words(levels, bits), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
    stored |= {} if kind.get("symmetric") else {"weight_zero_point": words(zeros.T, bits).T}
    return stored | ({"weight_g_idx": groups} if kind.get("scattered") else {}), dense


def gptq(shape, bits=4, group=128, less=1, **kind):
    levels, scales, zeros, groups, dense = integers(shape, bits, group, torch.float16, **kind)
    stored = {"qweight": words(levels, bits).T, "qzeros": words((zeros.T - less) % 2**bits, bits), "scales": scales.T}
    return stored | {"g_idx": groups, "bias": torch.zeros(shape[0], dtype=torch.float16)}, dense


def awq(shape, group=64):
    levels, scales, zeros, _, dense = integers(shape, 4, group, torch.float16)
    qweight, qzeros = (words(t.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1)) for t in (levels, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, dense


def fp4(shape, kind):
    codes, group = torch.randint(16, shape), 32 if kind == "mxfp4" else 16
    data, values = (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), torch.from_numpy(E2M1).float()[codes]
    if kind == "mxfp4":
        powers = torch.randint(118, 122, (shape[0], shape[1] // group)).byte()
        return {"weight_packed": data, "weight_scale": powers}, values * 2.0 ** (powers - 127.0).repeat_interleave(
            32, 1
        )
    scales, whole = (
        (448 * torch.rand(shape[0], shape[1] // group) ** 3).to(torch.float8_e4m3fn),
        1e4 + 1e4 * torch.rand(1),
    )
    dense = values * scales.float().repeat_interleave(group, 1) / whole
    if kind == "modelopt":
        return {"weight": data, "weight_scale": scales, "weight_scale_2": 1 / whole[0], "input_scale": whole[0]}, dense
    stored = {"weight_packed": data, "weight_scale": scales, "weight_global_scale": whole}
    return stored | {"input_global_scale": whole + 1}, dense


def bytes_with_scales(shape, block, name="weight_scale", dtype=torch.bfloat16, data_type=torch.float8_e4m3fn):
    rows, columns = (size or whole for size, whole in zip(block, shape, strict=True))
    data = (40 * torch.randn(shape)).clamp(-127, 127).to(data_type)
    scales = ((0.5 + torch.rand(shape[0] // rows, shape[1] // columns)) / 1024).to(dtype)
    dense = data.float() * scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return {"weight": data, name: scales.reshape(1) if block == (None, None) else scales}, dense


def mixed(shape):
    """The same words and scales would fit either width."""
    return compressed(shape, 4, 128, symmetric=True) if 384 in shape else compressed(shape, 8, 64, symmetric=True)


def compressed_settings(layout, *weights):
    groups = {f"group_{n}": {"targets": ["Linear"], "weights": each} for n, each in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def packed_settings(*sizes, symmetric=True):
    weights = ({"num_bits": bits, "group_size": group, "type": "int", "symmetric": symmetric} for bits, group in sizes)
    return compressed_settings("pack-quantized", *weights)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
FP8 = {"num_bits": 8, "type": "float"}
NVFP4 = compressed_settings("nvfp4-pack-quantized", {"num_bits": 4, "type": "float", "group_size": 16})
MXFP4 = compressed_settings("mxfp4-pack-quantized", {"num_bits": 4, "type": "float", "group_size": 32})
MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
SCHEMES = {  # a writer, its settings, and the format that the experts' pages must have
    "pack-quantized": (partial(compressed, symmetric=True), packed_settings((4, 32)), "int4-g32"),
    "asymmetric": (partial(compressed, group=128), packed_settings((4, 128), symmetric=False), "int4-g128"),
    "two widths": (mixed, packed_settings((8, 64), (4, 128)), "int4-g128"),
    "actorder": (partial(compressed, scattered=True), packed_settings((4, 32), symmetric=False), None),
    "nvfp4": (partial(fp4, kind="nvfp4"), NVFP4, "nvfp4"),
    "mxfp4": (partial(fp4, kind="mxfp4"), MXFP4, "mxfp4"),
    "fp8 by row": (partial(bytes_with_scales, block=(1, None)), compressed_settings("float-quantized", FP8), "fp8"),
    "fp8 by tensor": (partial(bytes_with_scales, block=(None, None)), {"quant_method": "fp8"}, "fp8"),
    "fp8 by block": (
        partial(bytes_with_scales, block=(128, 128)),
        compressed_settings("float-quantized", FP8 | {"block_structure": [128, 128]}),
        "fp8",
    ),
    "fp8 with .scale": (
        partial(bytes_with_scales, block=(128, 128), name="scale", dtype=torch.float8_e8m0fnu),
        {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"},
        "fp8",
    ),
    "int8": (
        partial(bytes_with_scales, block=(1, None), data_type=torch.int8),
        compressed_settings("int-quantized", {"num_bits": 8, "type": "int"}),
        "int8",
    ),
    "gptq": (gptq, GPTQ, "int4-g128"),
    "gptq v2": (partial(gptq, less=0), GPTQ | {"checkpoint_format": "gptq_v2"}, "int4-g128"),
    "gptq of 8 bits": (partial(gptq, bits=8, group=256), GPTQ | {"bits": 8, "group_size": 256}, "int8-g256"),
    "gptq desc_act": (partial(gptq, scattered=True), GPTQ | {"desc_act": True}, None),
    "awq": (awq, AWQ, "int4-g64"),
    "modelopt": (partial(fp4, kind="modelopt"), MODELOPT, "nvfp4"),
}


def quantise(source, folder, writer, settings, which=r"(q|o|gate|up|down)_proj\.weight$"):
    """Writes `folder/published`, and `folder/dense` with the same weights."""
    published, dense = (shutil.copytree(source, folder / name) for name in ("published", "dense"))
    stored, weights = {}, {}
    torch.manual_seed(0)
    for key, tensor in sorted(tensors_of(source).items()):
        if re.search(which, key):
            own, weights[key] = writer(tuple(tensor.shape))
            stored |= {key: None} | {key.removesuffix("weight") + name: t.clone() for name, t in own.items()}
    edit_tensors(published, stored)
    edit_tensors(dense, weights)
    if "producer" in settings:
        (published / "hf_quant_config.json").write_text(json.dumps(settings))
    else:
        edit_config(published, quantization_config=settings)
    return published, dense
