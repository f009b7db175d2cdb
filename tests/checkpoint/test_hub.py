"""Downloads, against a hub on loopback."""

import shutil

import pytest
import torch
from published_support import edit_config, edit_tensors
from training_support import cli, logits_of, train

import pagemoe
from support import assert_same_bits, save_stock

NAME = "someone/tiny"


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return save_stock(tmp_path_factory.mktemp("other"), "mixtral", shard="100KB")


def logits_from(source, **options):
    return logits_of(pagemoe.build_paged(source, "cpu", **options))


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_only_the_model_is_downloaded_and_only_once(mock_hub, other, tmp_path, honours_ranges):
    folder = shutil.copytree(other, tmp_path / "model")
    for name in ("training_config.json", "consolidated.safetensors", "pytorch_model.bin"):
        (folder / name).write_text("{}")
    mock_hub.publish(NAME, folder)
    mock_hub.honours_ranges = honours_ranges
    for _ in range(2):
        assert_same_bits(logits_from(NAME), logits_from(other))
        assert sorted(mock_hub.downloads) == sorted(path.name for path in other.iterdir())


def test_a_revision_picks_a_branch_or_a_commit_and_a_run_keeps_it(mock_hub, tiny, other, tmp_path):
    mock_hub.publish(NAME, tiny)
    commit = mock_hub.publish(NAME, other, "next")
    assert cli("build", NAME, "--revision", "next", "--json").json["model_type"] == "mixtral"
    assert cli("verify", NAME, "--revision", "next", "--json").json["ok"]
    assert_same_bits(logits_from(NAME), logits_from(tiny))
    trainer = train(pagemoe.build_paged(NAME, "cpu", revision=commit), 1)
    trainer.save(tmp_path / "run")
    shutil.rmtree(tmp_path / "hub-cache")
    assert_same_bits(logits_from(tmp_path / "run"), logits_of(trainer.model))
    assert "no such revision" in cli("build", NAME, "--revision", "absent").refusal
    assert "on this machine" in cli("build", tiny, "--revision", "next").refusal


def test_a_commit_that_lands_during_a_download_is_not_mixed_in(mock_hub, tiny, other):
    mock_hub.publish(NAME, other)
    mock_hub.after_download = lambda: mock_hub.publish(NAME, tiny)
    assert_same_bits(logits_from(NAME), logits_from(other))


def test_a_gated_or_private_repository_says_to_log_in(mock_hub, tiny):
    assert "log in" in cli("build", NAME).refusal
    mock_hub.publish(NAME, tiny)
    mock_hub.gated.add(NAME)
    assert "gated; accept its terms on its page, then log in" in cli("build", NAME).err


FAULTS = {
    "bitsandbytes": lambda folder: edit_config(folder, quantization_config={"quant_method": "bitsandbytes"}),
    "has no experts": lambda folder: edit_config(folder, model_type="llama"),
    "lm_head.weight is torch.uint8": lambda folder: edit_tensors(folder, {"lm_head.weight": torch.ones(2, 2).byte()}),
    "unknown tensor model.surprise": lambda folder: edit_tensors(folder, {"model.surprise": torch.ones(1)}),
    "model.safetensors is missing": lambda folder: (folder / "model.safetensors").unlink(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_what_cannot_be_loaded_is_refused_before_its_shards_are_downloaded(mock_hub, tiny, tmp_path, message):
    FAULTS[message](folder := shutil.copytree(tiny, tmp_path / "model"))
    mock_hub.publish(NAME, folder)
    with pytest.raises(ValueError, match=message):
        pagemoe.build_paged(NAME, "cpu")
    assert not mock_hub.shards_downloaded
