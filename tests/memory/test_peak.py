"""A command's peak RSS stays within the budget that it suggests. benchmarks/peak_memory.py has the whole matrix."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from training_support import cli

from pagemoe.checkpoint import internals
from pagemoe.models.sizing import measure_trunk

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "peak_memory.py"))


@pytest.mark.skipif(sys.platform != "linux", reason="the plan's allowance for the runtime is Linux's")
@pytest.mark.parametrize(
    ("kind", "work", "tokens"),
    [
        ("qwen3_5_moe_text", "lora", 512),
        ("deepseek_v3", "generate", 4096),
        ("gpt_oss", "serve", 9000),
        ("nemotron_h", "eval", 2048),
    ],
)
def test_the_peak_is_within_the_suggested_budget_and_near_the_estimate(kind, work, tokens, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    model = BENCHMARK["write_model"](kind, tmp_path / "model")
    found = BENCHMARK["measure"](work, model, tmp_path, tokens, cold=work == "generate")
    shutil.rmtree(tmp_path)
    assert found["estimate"] / 1.5 <= found["peak"] <= found["budget"]


GEMMA = {
    "num_hidden_layers": 30,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5,
    "sliding_window": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}


@pytest.mark.parametrize(
    ("family", "changes", "values"),
    [
        ("glm4_moe_lite", {}, 47 * (512 + 64)),
        ("deepseek_v3", {}, 61 * (512 + 64)),
        ("gemma4_text", GEMMA, 5 * 2 * 2 * 512),
        ("qwen3_5_moe_text", {}, 10 * 2 * 2 * 256),
        ("gpt_oss", {"num_hidden_layers": 24}, 12 * 2 * 8 * 64),
    ],
)
def test_a_published_shape_is_planned_for_the_values_that_a_token_adds(family, changes, values):
    skeleton = internals.build_skeleton(transformers.AutoConfig.for_model(family, **changes), torch.bfloat16)
    internals.strip_experts(skeleton)
    trunk = measure_trunk(skeleton, [], torch.device("cpu"))
    assert (trunk.cache_per_token, trunk.score_heads) == (2 * values, 0)


def test_build_reports_the_cache(tiny):
    assert (
        cli("build", tiny, "--max-context", 100, "--json").json["generating"]["cache_bytes"] == 100 * 2 * 2 * 2 * 8 * 4
    )
