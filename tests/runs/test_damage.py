"""Damaged runs, and sources that have moved or changed."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from training_support import build, cli, flip_byte, logits_of, manifest_of, text_file, train, train_words

from support import assert_same_bits, folder_bytes


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    source = shutil.copytree(tiny, folder / "source")
    assert cli(*train_words(source, text_file(folder), folder / "run", "--steps", 2)).json
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained / "run", tmp_path / "run")


@pytest.fixture
def fresh(tiny, tmp_path):
    """A run with a source of its own, both under `home`."""
    source = shutil.copytree(tiny, tmp_path / "home/source")
    assert cli(*train_words(source, text_file(tmp_path), tmp_path / "home/run", "--steps", 1)).json
    return source, tmp_path / "home/run"


@pytest.mark.parametrize("where", ["data", "header"])
@pytest.mark.parametrize("kind", ["weights-0-0", "state-0-0", "trunk", "trunk-state"])
def test_a_flipped_byte_is_named_by_verify_and_never_trained_on(trained, run, kind, where):
    path = run / "pages" / f"000001-{kind}.safetensors"
    flip_byte(path, -3 if where == "data" else path.read_bytes().index(b"crc32:") + 8)
    before = {name: data for name, data in folder_bytes(run).items() if name.name != "metrics.jsonl"}
    verified = cli("verify", run, "--json")
    assert path.name in verified.refusal and not json.loads(verified.out)["ok"]
    resumed = cli(*train_words(trained / "source", trained / "text.txt", run, "--resume", "--steps", 20))
    assert resumed.status == 1 and f"{path} is damaged" in resumed.err.splitlines()[-1]
    assert before.items() <= folder_bytes(run).items()


def test_any_flipped_byte_in_the_manifest_is_caught(run):
    path = run / "pagemoe-run.json"
    for offset in range(0, path.stat().st_size, 53):
        flip_byte(path, offset)
        assert path.name in cli("verify", run).refusal
        assert path.name in cli("generate", run, "--prompt", "a").refusal
        flip_byte(path, offset)


def test_verify_lists_every_missing_or_truncated_file(run):
    assert cli("verify", run, "--json").json["ok"]
    missing, cut = (run / "pages" / name for name in list(manifest_of(run)["files"])[:2])
    missing.unlink()
    cut.write_bytes(cut.read_bytes()[:-1])
    verified = cli("verify", run)
    assert "1 more" in verified.refusal and missing.name in verified.out and cut.name in verified.out


def test_a_newer_format_asks_for_a_newer_release(run):
    (run / "pagemoe-run.json").write_text(json.dumps(manifest_of(run) | {"pagemoe_run": 3}))
    assert "newer pagemoe" in cli("generate", run, "--prompt", "a").refusal


def test_verify_names_a_checkpoints_nan(tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "source")
    tensors = load_file(tiny / "model.safetensors")
    assert cli("verify", source, "--json").json["tensors"] == len(tensors)
    name = "model.layers.1.mlp.experts.5.up_proj.weight"
    tensors[name] = tensors[name].index_fill(0, torch.tensor(2), torch.nan)
    save_file(tensors, source / "model.safetensors")
    assert name in cli("verify", source).refusal


def test_a_moved_source_is_detected_and_can_be_pointed_to(fresh, tiny_bf16, tmp_path):
    source, run = fresh
    expected, moved = logits_of(build(run)), source.rename(tmp_path / "elsewhere")
    assert "--source" in cli("generate", run, "--prompt", "a").refusal
    assert "no longer at" in cli("verify", run).refusal
    assert "has changed" in cli("verify", run, "--source", tiny_bf16).refusal
    assert cli("verify", run, "--source", moved).status == 0
    assert_same_bits(logits_of(build(run)), expected)
    for name in (moved, run):
        assert cli(*train_words(name, tmp_path / "text.txt", run, "--resume")).json["step"] == 4


def test_a_run_moved_together_with_its_source_just_opens(fresh, tmp_path):
    expected = logits_of(build(fresh[1]))
    shutil.copytree(tmp_path / "home", tmp_path / "new", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "home")
    assert_same_bits(logits_of(build(tmp_path / "new/run")), expected)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_changed_source_is_refused_everywhere(fresh, tmp_path, name):
    source, run = fresh
    path = source / name
    flip_byte(path, path.read_bytes().index(b"1e-06") + 4 if name == "config.json" else -4)
    for words in (
        ["verify", run],
        ["generate", run, "--prompt", "a"],
        ["export", run, "--out", tmp_path / "out"],
        train_words(source, tmp_path / "text.txt", run, "--resume"),
    ):
        assert f"{path} has changed" in cli(*words).refusal


def test_a_source_that_moves_before_the_first_save_costs_no_training(tiny, tmp_path):
    trainer = train(build(shutil.copytree(tiny, tmp_path / "source")), 1)
    (tmp_path / "source").rename(tmp_path / "moved")
    trainer.save(tmp_path / "run")
    trainer.close()
    assert cli("verify", tmp_path / "run", "--source", tmp_path / "moved").status == 0
    assert_same_bits(logits_of(build(tmp_path / "run")), logits_of(trainer.model))


@pytest.mark.parametrize("kind", ["trunk", "trunk-state"])
def test_what_a_failed_load_left_behind_cannot_be_saved(tiny, run, tmp_path, kind):
    [path] = run.glob(f"pages/*-{kind}.safetensors")
    flip_byte(path, path.stat().st_size // 2)
    trainer = train(build(tiny), 0)
    with pytest.raises(ValueError, match="damaged"):
        trainer.load(run)
    with pytest.raises(ValueError, match="must not be saved"):
        trainer.save(tmp_path / "other")
