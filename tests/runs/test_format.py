"""Runs saved in each format version must open and resume in every later release."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from training_support import cli, logits_of, manifest_of

import pagemoe
from support import assert_within

FIXTURE = Path(__file__).parents[1] / "fixtures/run-v1"


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_version_1_run_opens_and_resumes_with_known_logits(tmp_path, name):
    folder, known = shutil.copytree(FIXTURE, tmp_path / "copy"), load_file(FIXTURE / "logits.safetensors")
    run = folder / name
    assert manifest_of(run)["pagemoe_run"] == 1
    assert cli("verify", run, "--json").json["ok"]
    assert_within(logits_of(pagemoe.build_paged(run, "cpu"))[0, -1], known[name], 1e-5)
    words = ("--data", folder / "text.txt", "--out", run, "--resume", "--steps", 5, "--device", "cpu", "--json")
    assert cli("train", run, *words).json["step"] == 5
    assert (known[f"{name}-resumed"] - known[name]).abs().max() > 1e-3
    assert_within(logits_of(pagemoe.build_paged(run, "cpu"))[0, -1], known[f"{name}-resumed"], 1e-5)


def test_a_version_2_run_opens_and_resumes_with_known_logits(tmp_path):
    first = shutil.copytree(FIXTURE, tmp_path / "run-v1")
    folder = shutil.copytree(FIXTURE.with_name("run-v2"), tmp_path / "run-v2")
    run, known = folder / "run", load_file(folder / "logits.safetensors")
    assert manifest_of(run)["pagemoe_run"] == 2
    assert cli("verify", run, "--json").json["ok"]
    assert_within(logits_of(pagemoe.build_paged(run, "cpu"))[0, -1], known["saved"], 1e-5)
    words = ("--data", first / "text.txt", "--out", run, "--resume", "--steps", 5, "--device", "cpu", "--json")
    assert cli("train", run, *words).json["step"] == 5
    assert (known["resumed"] - known["saved"]).abs().max() > 1e-3
    assert_within(logits_of(pagemoe.build_paged(run, "cpu"))[0, -1], known["resumed"], 1e-5)
