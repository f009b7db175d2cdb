"""What cannot be loaded is refused in one line that names the cause, and no file is touched."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import pagemoe
from pagemoe.checkpoint import internals
from pagemoe.checkpoint.internals import weight_mapping
from pagemoe.loader.build import ModelLoader
from pagemoe.pager.errors import PagemoeError, PlanError
from support import folder_bytes, save_stock

EXPERT, NORM = "model.layers.1.mlp.experts.3.up_proj.weight", "model.norm.weight"
FUSED = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def assert_refused(folder, message, **options):
    before = folder_bytes(folder)
    with pytest.raises(PagemoeError, match=message) as caught:
        pagemoe.build_paged(folder, "cpu", **options)
    assert "\n" not in str(caught.value)
    assert folder_bytes(folder) == before


def edit_tensors(folder, changes):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: t for name, t in tensors.items() if t is not None}, folder / "model.safetensors")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


FAULTS = {
    "missing expert": (EXPERT, None),
    "missing first expert": (EXPERT.replace("3", "0"), None),
    "extra expert": (EXPERT.replace("3", "8"), torch.ones(19, 32)),
    "scale": (EXPERT + "_scale_inv", torch.ones(1)),
    "expert bias": (EXPERT.replace("weight", "bias"), torch.ones(19)),
    "transposed expert": (EXPERT, torch.ones(32, 19)),
    "quantised expert": (EXPERT, torch.ones(19, 32, dtype=torch.int8)),
    "both layouts": (FUSED, torch.ones(8, 32, 19)),
    "missing trunk": (NORM, None),
    "extra trunk": ("model.surprise", torch.ones(1)),
    "misshapen trunk": (NORM, torch.ones(31)),
    "quantised trunk": ("lm_head.weight", torch.ones(260, 32).to(torch.float8_e4m3fn)),
}


@pytest.mark.parametrize(("name", "tensor"), FAULTS.values(), ids=FAULTS)
def test_a_missing_extra_or_misshapen_tensor_fails_by_name(folder, name, tensor):
    edit_tensors(folder, {name: tensor})
    message = name.replace("3.up_proj.weight_", ".*")  # some releases of transformers rename a scale first
    assert_refused(folder, message)
    with pytest.raises(PagemoeError, match=message):
        ModelLoader(folder, "cpu").check_trunk()


def test_a_projection_that_every_expert_lacks_is_named(folder):
    edit_tensors(folder, {EXPERT.replace("3", str(expert)): None for expert in range(8)})
    assert_refused(folder, "model.layers.1.mlp.experts.gate_up_proj")


@pytest.mark.parametrize("tensor", [None, torch.ones(7, 32, 19), torch.ones(8, 19, 32), torch.ones(())])
def test_a_faulty_fused_tensor_fails_by_name(tmp_path, tensor):
    edit_tensors(save_stock(tmp_path, fused=True), {FUSED: tensor})
    assert_refused(tmp_path, FUSED)


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda data: data[:-1], "truncated"), (lambda data: data[:8] + b"!" + data[9:], "not valid JSON")],
)
def test_a_damaged_shard_is_named(tmp_path, damage, message):
    shard = sorted(save_stock(tmp_path, shard="60KB").glob("*.safetensors"))[1]
    shard.write_bytes(damage(shard.read_bytes()))
    assert_refused(tmp_path, f"{shard.name}.*{message}")
    shard.unlink()
    assert_refused(tmp_path, f"{shard.name} is missing")


CONFIGS = {
    "llama has no experts": {"model_type": "llama"},
    "jetmoe has no experts": {"model_type": "jetmoe"},
    "vit is not a causal": {"model_type": "vit"},
    "'unheard_of'": {"model_type": "unheard_of"},
    "quantised with hqq": {"quantization_config": {"quant_method": "hqq"}},
    "not a valid qwen3_moe config.*hidden_size": {"hidden_size": "wide"},
    "only 8 experts": {"num_experts_per_tok": 9},
    "cannot build qwen3_moe": {"hidden_act": "unheard_of"},
}


@pytest.mark.parametrize("message", CONFIGS)
def test_dense_models_and_bad_configs_are_refused_by_name(folder, message):
    edit_config(folder, **CONFIGS[message])
    assert_refused(folder, message)


def test_an_unknown_conversion_is_refused_by_name(folder, monkeypatch):
    class Scramble:
        pass

    route = weight_mapping._route
    monkeypatch.setattr(
        weight_mapping, "_route", lambda *a: internals.KeyRoute((r := route(*a)).parts, [*r.operations, Scramble()])
    )
    assert_refused(folder, "needs Scramble")


@pytest.mark.parametrize(
    "options", [{"resident": 0}, {"dtype": "int8"}, {"dispatch": "x"}, {"trainable": "x"}, {"host_memory": "x"}]
)
def test_a_bad_option_is_named(tiny, options):
    assert_refused(tiny, f"{next(iter(options))} must be", **options)


@pytest.mark.parametrize("budget", ["device_memory", "host_memory"])
def test_an_impossible_budget_is_refused_with_one_that_fits(tiny, budget):
    assert_refused(tiny, f"the budget is 1.00 KiB; it fits with {budget}=", **{budget: "1KiB"})
    with pytest.raises(PlanError) as caught:
        pagemoe.build_paged(tiny, "cpu", **{budget: "1KiB"})
    pagemoe.build_paged(tiny, "cpu", **caught.value.fix)(torch.tensor([[1]]))


def test_a_source_that_is_no_checkpoint_is_named(tmp_path):
    assert_refused(tmp_path, "config.json")
    assert_refused(tmp_path / "absent", "no folder")
