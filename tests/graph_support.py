"""Models that decode in graphs, on a GPU or on the fake one."""

from contextlib import contextmanager
from dataclasses import replace

import torch
from quant_support import calls_to

from pagemoe.decode.graphs.runner import GraphDecoding
from pagemoe.loader import model as paged_model
from pagemoe.loader.build import ModelLoader
from pagemoe.memory.machine import Machine
from pagemoe.units import GIB
from support import FAMILIES, save_stock

LAYERS, EXPERTS = 2, 6
_SETTINGS = {  # that each family's layer must honour, all away from their defaults
    "granitemoe": {"residual_multiplier": 0.4, "embedding_multiplier": 5.0, "attention_multiplier": 0.05},
    "mixtral": {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 64},
    "olmoe": {"num_experts_per_tok": 3, "rms_norm_eps": 0.01},
    "qwen3_moe": {
        "norm_topk_prob": True,
        "attention_bias": True,
        "num_attention_heads": 2,
        "hidden_size": 64,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0},
    },
}


def save_small(folder, family="qwen3_moe", **changes):
    """No size is a power of two that need not be."""
    sizes = {"hidden_size": 48, "num_attention_heads": 3, "num_key_value_heads": 1, "num_hidden_layers": LAYERS}
    own = {"moe_intermediate_size": 32, "head_dim": 16, "num_experts": EXPERTS, "num_local_experts": EXPERTS}
    own = {name: value for name, value in own.items() if name in FAMILIES[family]}
    return save_stock(folder, family, **sizes | own | _SETTINGS.get(family, {}) | changes)


def build_on(gpu, folder, *, frames=None, **options):
    """On CUDA if `gpu` is None. `frames` is the number of experts that host memory has room for."""
    loader = ModelLoader(folder, "cuda" if gpu is None else "cpu", **{"max_context": 256} | options)
    planner = loader.pager.cache.planner
    planner._machine = Machine(16 * GIB, 4 * GIB, GIB)
    if frames is not None:
        others = sum(row.host for row in planner.plan.rows if row.label != "experts")
        planner.budget = replace(planner.budget, host_memory=others + frames * loader.pager.cache.weights.slot_bytes)
    model = loader.build()
    if gpu is not None:
        model.pager.cache.copy_engine, model.graph_decoding = gpu.copy_engine, GraphDecoding(lambda _: gpu, kind="cpu")
        for module in model.modules():  # these call the CPU's kernels, which the fake cannot record
            vars(module).pop("forward", None)
    return model


@contextmanager
def module_passes(model, count):
    """Check how many passes over real tokens go through transformers' own modules."""
    with calls_to(paged_model, "_forward_through_modules") as calls:
        yield
    assert sum(arguments[0].pager is model.pager for arguments in calls) == count


def assert_pool_is_sound(model):
    """The table agrees with itself, and each slot holds the bytes of the page that the table names."""
    pool = model.pager.cache.weights
    pool.table.check()
    for key in set(pool.table.slot_of) - pool.table.dirty:
        layer, image = pool.layers[key[0]], torch.zeros(pool.slot_bytes, dtype=torch.uint8)
        layer.origin(key[1]).read(layer.layout, image.numpy())
        with pool.stream([key]) as pages:
            found = next(pages).tensors
            for name, expected in layer.layout.views(image).items():
                assert torch.equal(found[name].cpu().view(torch.uint8), expected.view(torch.uint8)), key
