"""Models wide enough for the kernels, quantised checkpoints, and decoders written from the manual's layouts."""

import json
import shutil
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from training_support import cli
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from pagemoe.kernels.matrix import LEAST_WEIGHTS
from support import FAMILIES, load_stock, save_stock

HIDDEN, INNER, LAYERS, EXPERTS = 256, 384, 2, 4
assert HIDDEN * INNER >= LEAST_WEIGHTS, "these experts would never reach a kernel"
_COUNT = ("num_local_experts", "num_experts", "n_routed_experts")
CACHE = "cache" if "cache" in MoeCausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def save_wide(folder, family="qwen3_moe", **changes):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "initializer_range": 0.02}
    own = {"moe_intermediate_size": INNER, "head_dim": 32} | dict.fromkeys(_COUNT, EXPERTS)
    return save_stock(folder, family, **sizes | {k: v for k, v in own.items() if k in FAMILIES[family]} | changes)


def packed(source, out, *flags):
    assert cli("build", source, "--out", out, "--device", "cpu", "--json", *flags).json
    return out


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edited(source, folder, change):
    """A copy of a checkpoint, after `change` has altered its dictionary of tensors."""
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def decode(name, data, scales, block=(128, 128)):
    """A quantised matrix in float64, without pagemoe's code."""
    rows = len(data)
    if name == "fp8":
        spread = np.kron(scales.double().numpy(), np.ones(block))
        return data.double() * torch.from_numpy(spread[:rows, : data.shape[1]])
    data, scales = data.numpy(), scales.double().numpy()
    if name == "int8":
        return torch.from_numpy(data * scales)
    groups = data.reshape(rows, -1, 16)
    values = np.empty((rows, groups.shape[1], 32))
    if name == "int4":
        values[..., :16], values[..., 16:] = groups % 16, groups // 16
        values = values * scales[..., :1] + scales[..., 1:]
    else:
        values[..., 0::2], values[..., 1::2] = E2M1[groups % 16], E2M1[groups // 16]
        values = values * 2.0 ** (scales[..., None] - 127)
    return torch.from_numpy(values.reshape(rows, -1))


def as_fp8(source, folder, block=(128, 128), scale_dtype=torch.float32):
    """The layout of DeepSeek's and Qwen's releases: every projection that fills whole blocks, in the trunk too."""
    kept = []
    torch.manual_seed(0)

    def quantise(tensors):
        for key, weight in list(tensors.items()):
            if weight.dim() < 2:
                continue
            if "_proj" not in key or weight.shape[-2] % block[0] or weight.shape[-1] % block[1]:
                kept.append(key.removesuffix(".weight"))
                continue
            tiles = weight.float().unflatten(-1, (-1, block[1])).unflatten(-3, (-1, block[0]))
            scales = tiles.abs().amax((-3, -1), keepdim=True) / 448
            scales = (scales * (1 + 3 * torch.rand(scales.shape))).to(scale_dtype)  # so that no two are alike
            tensors[key] = (tiles / scales.float()).to(torch.float8_e4m3fn).view(weight.shape)
            tensors[key + "_scale_inv"] = scales.squeeze(-3, -1).contiguous()

    edited(source, folder, quantise)
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(block)}
    edit_json(folder / "config.json", quantization_config=scheme | {"modules_to_not_convert": kept})
    return folder


def as_mxfp4(source, folder):
    """The layout of gpt-oss's release. The experts are random bytes, so every code occurs."""

    def quantise(tensors):
        generator = torch.Generator().manual_seed(0)
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(key).shape
            shape = experts, outputs, inputs // 32
            tensors[key + "_blocks"] = torch.randint(0, 256, (*shape, 16), generator=generator, dtype=torch.uint8)
            tensors[key + "_scales"] = torch.randint(118, 122, shape, generator=generator, dtype=torch.uint8)

    edited(source, folder, quantise)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept})
    return folder


def load_dequantised(folder):
    """transformers' own dequantised model of a published checkpoint, in fp32."""
    scheme = json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]
    kind = transformers.Mxfp4Config if scheme == "mxfp4" else transformers.FineGrainedFP8Config
    return load_stock(folder, quantization_config=kind(dequantize=True), dtype=torch.float32).float()


def store_tensors(store):
    """Every tensor of a packed store, read by the safetensors library."""
    return {key: tensor for path in store.glob("*.safetensors") for key, tensor in load_file(path).items()}


def dequantised_stock(store, source):
    """The stock model of `source`, given the weights that a store holds."""
    model, tensors = load_stock(source, dtype=torch.float32), store_tensors(store)
    formats = json.loads((store / "pagemoe-store.json").read_text())["formats"]

    def matrix(key, format):
        return decode(format["name"], tensors[key], tensors[key + "_scales"], format["block"])

    with torch.no_grad():
        for key, parameter in model.named_parameters():
            owner, _, name = key.rpartition(".")
            if owner not in formats:
                int8 = tensors[key].dtype == torch.int8
                parameter.copy_(matrix(key, {"name": "int8", "block": None}) if int8 else tensors[key])
                continue
            for expert, target in enumerate(parameter):
                if formats[owner] is None or name.endswith("_bias"):
                    target.copy_(tensors[f"{owner}.{expert}.{name}"])
                else:
                    weight = matrix(f"{owner}.{expert}.{name}", formats[owner])
                    target.copy_(weight.T if model.get_submodule(owner).is_transposed else weight)
    return model


def tokens(count, seed=0):
    return torch.randint(0, 256, (1, count), generator=torch.Generator().manual_seed(seed))


def step(model, ids, cache=None, **options):
    """The logits of one pass, and the cache after it."""
    with torch.no_grad():
        output = model(input_ids=ids, use_cache=True, **{CACHE: cache}, **options)
    return output.logits, output[CACHE]


def run(model, ids, pieces, cache=None):
    """The logits of `ids`, fed in pieces of these lengths, and the cache after them."""
    found = []
    for piece in ids.split(pieces, dim=1):
        logits, cache = step(model, piece, cache)
        found.append(logits)
    return torch.cat(found, dim=1), cache


def prefill_and_decode(model):
    """A long pass, a pass of few rows and single tokens, which each take another path."""
    return run(model, tokens(30), [21, 3, *[1] * 6])[0]


@contextmanager
def calls_to(owner, name):
    """The arguments of each call that a class's method gets."""
    calls, original = [], getattr(owner, name)

    def spy(*arguments, **options):
        calls.append(arguments)
        return original(*arguments, **options)

    with mock.patch.object(owner, name, spy):
        yield calls
