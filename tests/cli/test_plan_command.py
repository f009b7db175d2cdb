"""`pagemoe plan`: the plans of `build`, from headers or a config alone."""

import shutil
from unittest import mock

import pytest
import torch
from four_bit_support import SCHEMES, quantise
from published_support import edit_config, save_adapter
from quant_support import save_wide
from training_support import cli

from pagemoe.kernels.matrix import Matrix
from pagemoe.memory.machine import Machine
from pagemoe.tools import rates
from support import load_stock

BUDGET = ("--device", "cpu", "--resident", 5, "--host-memory", "4GiB", "--seq-len", 32, "--json")


@pytest.fixture(autouse=True)
def steady(monkeypatch):
    """The same free memory for each command, and one call for each measurement."""
    measure = Machine.measure
    monkeypatch.setattr(
        Machine, "measure", lambda device, share: Machine(4 << 30, measure(device, share).device, 512 << 20)
    )
    monkeypatch.setattr(rates, "seconds_of", lambda work, device: (work(), 1e-3)[1])


def plans(outcome):
    return {key: outcome.json[key] for key in ("model_type", "device", "experts", "generating", "training", "slots")}


def bare(source, folder):
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    return folder


@pytest.mark.parametrize("method", ["all", "lora"])
def test_a_folder_its_config_and_the_hub_give_the_plans_of_build(mock_hub, tiny, tmp_path, method):
    mock_hub.publish("someone/tiny", tiny)
    words = (*BUDGET, "--trainable", method)
    built = cli("build", tiny, *words)
    local, config, remote = (cli("plan", each, *words) for each in (tiny, bare(tiny, tmp_path / "a"), "someone/tiny"))
    assert plans(built) == plans(local) == plans(config) == plans(remote)
    assert built.json.keys() <= remote.json.keys() and built.json["estimate"].keys() == remote.json["estimate"].keys()
    size = (tiny / "model.safetensors").stat().st_size
    assert (local.json["download_bytes"], remote.json["download_bytes"]) == (0, size)
    assert config.json["download_bytes"] == pytest.approx(size, rel=0.1)
    assert all(value > 0 for value in remote.json["speeds"].values()) and not mock_hub.shards_downloaded


def test_an_adapter_on_the_hub_is_planned_with_its_base_and_neither_is_downloaded(mock_hub, tiny, tmp_path):
    pytest.importorskip("peft")
    save_adapter(load_stock(tiny), tmp_path / "a", target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    built = cli("build", tmp_path / "a", *BUDGET, "--trainable", "lora")
    edit_config(tmp_path / "a", "adapter_config.json", base_model_name_or_path="someone/tiny")
    mock_hub.publish("someone/tiny", tiny)
    mock_hub.publish("someone/adapter", tmp_path / "a")
    assert plans(cli("plan", "someone/adapter", *BUDGET, "--trainable", "lora")) == plans(built)
    assert not mock_hub.shards_downloaded


def test_a_4_bit_config_plans_for_4_bit_experts(tmp_path):
    published, _ = quantise(save_wide(tmp_path / "source"), tmp_path, *SCHEMES["awq"][:2], r"experts.*weight$")
    with mock.patch.object(Matrix, "suits_kernels", False):
        built, planned = cli("build", published, *BUDGET), cli("plan", bare(published, tmp_path / "a"), *BUDGET)
    assert plans(planned) == plans(built) and planned.json["speeds"]["train_step_seconds"] is None


def test_fewer_slots_are_estimated_slower(tiny):
    with mock.patch("pagemoe.decode.estimate.measure_disk", return_value=1e5):
        few, every = (cli("plan", tiny, *BUDGET, "--resident", n).json["speeds"] for n in (2, "100%"))
    assert few["decode_tok_s"] < every["decode_tok_s"] and few["prefill_tok_s"] < every["prefill_tok_s"]
    assert few["train_step_seconds"] > every["train_step_seconds"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_card_that_is_not_here_can_be_planned_for(tiny):
    values = cli("plan", tiny, "--device", "cuda", "--device-memory", "2GiB", "--json").json
    assert values["device"] == "cuda:0" and 0 < values["generating"]["device_bytes"] <= 2 << 30
    assert values["speeds"]["decode_tok_s"] is None
    assert "this fits: pagemoe plan" in cli("plan", tiny, "--device", "cuda", "--device-memory", "1MiB").refusal
    assert "there is no device" in cli("plan", tiny, "--device", "cuda").refusal
    assert "there is no device" in cli("build", tiny, "--device", "cuda", "--device-memory", "2GiB").refusal
