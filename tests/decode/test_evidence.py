"""What is learnt from routing: the warm start, recorded routes and the speed estimate."""

import itertools
import json
import re
import shlex
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from quant_support import tokens
from training_support import cli

import pagemoe
from pagemoe.decode.warm_start import warm_up
from support import folder_bytes, load_stock

PROMPT = "Rivers"
SLOT = 8192  # of the tiny model: three fp32 matrices of 32 by 19, in whole blocks


@pytest.fixture(autouse=True)
def hot(tmp_path, monkeypatch, private_cache):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/pagemoe/hot"


def generate(source, *flags):
    options = ("--temperature", 0, "--max-new-tokens", 12, "--device", "cpu", "--resident", 5, "--json")
    return cli("generate", source, "--prompt", PROMPT, *options, *flags)


def stock_routes(source, reply):
    """`[token, layer, k]` for the prompt and each token of the reply that was fed back."""
    model, layers = load_stock(source), []
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: layers.append(inputs[1]))
    model(torch.tensor([[*PROMPT.encode(), *reply[:-1]]]))
    return torch.stack(layers, dim=1).numpy()


def warmed(source, resident):
    model = pagemoe.build_paged(source, "cpu", resident=resident)
    warm_up(model)
    return set(model.pager.cache.weights.table.slot_of)


def recorded(source, hot, uses):
    """Leave a record of these uses, by layer."""
    assert generate(source).json
    [path] = hot.iterdir()
    path.write_text(json.dumps({"version": 1, "uses": dict(enumerate(uses))}))
    return path


@pytest.mark.parametrize("fused", [False, True], ids=["modules", "fused"])
def test_recorded_routes_and_remembered_uses_are_the_stock_routers_choices(tiny, wide, tmp_path, hot, fused):
    source = wide() if fused else tiny
    routes = stock_routes(source, generate(source, "--record-routes", tmp_path / "routes.npy").json["token_ids"])
    found = np.load(tmp_path / "routes.npy")
    assert found.dtype == np.int32 and len(found) == 11
    np.testing.assert_array_equal(found, routes[len(PROMPT) :])
    [path] = hot.iterdir()
    uses = [np.bincount(routes[:, layer].ravel(), minlength=4 if fused else 8) for layer in range(2)]
    assert json.loads(path.read_text())["uses"] == {str(layer): u.tolist() for layer, u in enumerate(uses)}
    assert generate(source).json
    assert json.loads(path.read_text())["uses"] == {str(layer): (2 * u).tolist() for layer, u in enumerate(uses)}


def test_routes_never_replace_a_file_and_may_be_empty(tiny, tmp_path):
    path = tmp_path / "routes.npy"
    assert generate(tiny, "--record-routes", path, "--max-new-tokens", 1).json
    assert np.load(path).shape[:2] == (0, 2)
    before = path.read_bytes()
    for bad in (path, tmp_path / "nowhere/routes.npy"):
        refused = generate(tiny, "--record-routes", bad)
        assert refused.refusal and not refused.out
    assert path.read_bytes() == before


def test_a_second_generation_starts_warm_and_says_the_same(tiny):
    cold, warm = (generate(tiny, "--resident", 15).json for _ in range(2))
    assert warm["token_ids"] == cold["token_ids"]
    assert warm["hit_rate"] > cold["hit_rate"] + 0.1


def test_the_hottest_experts_are_loaded_and_no_unused_ones(tiny, tmp_path, hot):
    assert warmed(tiny, 3) == set() and len(warmed(tiny, "100%")) == 16
    recorded(tiny, hot, [[0, 50, 0, 0, 30, 0, 20, 0], [0, 0, 0, 90, 0, 0, 0, 10]])
    assert warmed(tiny, 3) == {(1, 3), (0, 1), (0, 4)}
    assert warmed(tiny, 12) == {(1, 3), (0, 1), (0, 4), (0, 6), (1, 7)}
    assert warmed(shutil.copytree(tiny, tmp_path / "another"), 3) == set()


def test_old_use_fades(tiny, hot):
    path = recorded(tiny, hot, [[1e9, *[0] * 7]] * 2)
    assert generate(tiny).json
    assert all(sum(uses) == 2 * (4096 + len(PROMPT) + 11) for uses in json.loads(path.read_text())["uses"].values())


def test_python_starts_warm_but_writes_nothing(tiny, hot):
    recorded(tiny, hot, [[1] * 8, [*[1] * 7, 0]])
    before, model = folder_bytes(hot), pagemoe.build_paged(tiny, "cpu", resident=15)
    model.generate(tokens(1), max_new_tokens=1)
    assert model.pager.stats().peak_resident == 15 and folder_bytes(hot) == before


@pytest.mark.parametrize(
    "text",
    [
        "{",
        '{"version": 1, "uses": []}',
        *(json.dumps({"version": 1, "uses": {0: u, 1: u}}) for u in ([1] * 7, [0] * 8, [np.nan] * 8, ["a"] * 8, None)),
        json.dumps({"version": 2, "uses": {0: [1] * 8, 1: [1] * 8}}),
    ],
)
def test_a_damaged_or_newer_record_is_ignored(tiny, hot, text):
    recorded(tiny, hot, []).write_text(text)
    assert warmed(tiny, 3) == set()


def test_a_cache_that_cannot_be_written_costs_only_the_warm_start(tiny, hot):
    hot.parent.mkdir(parents=True)
    hot.touch()
    assert generate(tiny).json["token_ids"]


def estimate(source, resident):
    done = cli("build", source, "--device", "cpu", "--resident", resident, "--json")
    return done.json["estimate"], " ".join(done.err.split())


@pytest.mark.parametrize("resident", [1, 4])
def test_the_estimate_is_the_disks_speed_over_a_tokens_misses(tiny, tmp_path, monkeypatch, resident):
    assert cli("build", tiny, "--out", tmp_path / "store").status == 0
    monkeypatch.setattr("pagemoe.decode.estimate.time", SimpleNamespace(perf_counter=itertools.count(0, 0.5).__next__))
    (found, said), speed, misses = estimate(tmp_path / "store", resident), 16 * SLOT / 0.5, 2 * 2 * (1 - resident / 16)
    expected = {"disk_bytes_s": speed, "hit_rate": resident / 16, "bytes_per_token": misses * SLOT}
    assert found == pytest.approx(expected | {"decode_tok_s": speed / misses / SLOT})
    assert f"about {speed / misses / SLOT:.3g} tok/s" in said


def test_the_estimate_uses_the_record_but_promises_all_hits_only_when_all_fit(tiny, hot):
    recorded(tiny, hot, [[496, 496, 0, 0, 0, 0, 0, 0]] * 2)
    found, _ = estimate(tiny, 4)
    assert found["hit_rate"] == pytest.approx(0.994) and found["decode_tok_s"] > 0
    found, said = estimate(tiny, "100%")
    assert (found["hit_rate"], found["decode_tok_s"]) == (1, None) and "Every expert fits" in said


def test_build_reports_the_store_and_plans_for_it(wide, tmp_path):
    done = cli("build", wide(), "--out", tmp_path / "store", "--quant", "int4", "--resident", 2, "--json")
    assert done.json["path"] == str(tmp_path / "store") and done.json["training"] is None
    assert done.json["bytes_written"] == sum(map(len, folder_bytes(tmp_path / "store").values()))
    assert done.json["estimate"]["bytes_per_token"] == pytest.approx(0.75 * 2 * 2 * 3 * 256 * 384 * 5 / 8)
    assert "8 int4 experts" in done.err and "too coarse" in " ".join(done.err.split())
    assert cli("build", tmp_path / "store", "--trainable", "lora", "--json").json["training"]["slots"] == 8


def test_a_plan_refused_after_packing_keeps_the_store_and_names_a_command_that_works(tiny, tmp_path):
    flags = ("--device", "cpu", "--device-memory", "64MiB", "--max-context", 10**7)
    done = cli("build", tiny, "--out", tmp_path / "store", *flags)
    assert done.status == 1 and "the store is whole" in done.err
    assert cli(*shlex.split(re.search("this fits: pagemoe (.*)", done.err)[1])).status == 0
