"""`owner/name:Q4_K_M`, against a hub on loopback."""

import shutil

import pytest
from gguf_support import write_gguf
from training_support import cli, logits_of, train

import pagemoe
from pagemoe.checkpoint.gguf.hub import open_headers
from support import assert_same_bits

pytestmark = pytest.mark.usefixtures("no_kernels")
NAME = "someone/tiny-GGUF"
PARTS = [f"Q8_0/tiny-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]


@pytest.fixture(scope="module")
def repository(ggufs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    (folder / "Q8_0").mkdir()
    write_gguf(folder / "Q8_0/tiny-Q8_0.gguf", split_max_tensors=20)
    write_gguf(folder / "tiny-F32.gguf", types=None, edit=lambda _, tensors: tensors.pop("output_norm.weight"))
    for name, family in {"tiny-Q4_K_M": "gemma4_text", "tiny-UD-Q4_K_M": "olmoe", "mmproj-Q8_0": "olmoe"}.items():
        shutil.copy(ggufs(family)[0], folder / f"{name}.gguf")
    return folder


def logits_from(source, **options):
    return logits_of(pagemoe.build_paged(source, "cpu", **options))


def test_only_the_named_quantisation_is_downloaded_and_only_once(mock_hub, repository):
    mock_hub.publish(NAME, repository)
    expected = []
    for tag, files in {"UD-Q4_K_M": ["tiny-UD-Q4_K_M.gguf"], "q4_k_m": ["tiny-Q4_K_M.gguf"], "Q8_0": PARTS}.items():
        expected += [name.rpartition("/")[2] for name in files]
        assert_same_bits(logits_from(f"{NAME}:{tag}"), logits_from(repository / files[0]))
        assert mock_hub.downloads == expected
    mock_hub.gated.add(NAME)  # so that any request would fail
    assert_same_bits(logits_from(f"{NAME}:{PARTS[1]}"), logits_from(repository / PARTS[0]))


def test_headers_alone_describe_a_model_and_refuse_one_that_would_not_load(mock_hub, repository):
    mock_hub.publish(NAME, repository)
    sizes = [file.file.size for file in open_headers(f"{NAME}:Q8_0", None).files.values()]
    assert sizes == [(repository / name).stat().st_size for name in PARTS]
    assert "missing the tensor output_norm.weight" in cli("build", f"{NAME}:F32").refusal
    assert "no quantisation Q2_K; it has F32, Q4_K_M, Q8_0, UD-Q4_K_M" in cli("build", f"{NAME}:Q2_K").refusal
    assert f"choose one as {NAME}:NAME, from F32, " in cli("build", NAME).refusal
    assert not mock_hub.downloads


def test_a_run_fetches_the_very_commit_that_it_was_trained_from(mock_hub, repository, ggufs, tmp_path):
    mock_hub.publish(NAME, repository)
    trainer = train(pagemoe.build_paged(f"{NAME}:Q8_0", "cpu", trainable="lora"), 1)
    trainer.save(tmp_path / "run")
    (tmp_path / "next").mkdir()
    mock_hub.publish(NAME, shutil.copy(ggufs("olmoe")[0], tmp_path / "next/tiny-Q8_0.gguf").parent)
    shutil.rmtree(tmp_path / "hub-cache")
    assert_same_bits(logits_from(tmp_path / "run"), logits_of(trainer.model))


def test_a_quantisation_is_planned_without_downloading_it(mock_hub, repository):
    mock_hub.publish(NAME, repository)
    words = ("--device", "cpu", "--resident", 3, "--seq-len", 16, "--trainable", "lora", "--json")
    planned, built = cli("plan", f"{NAME}:Q8_0", *words).json, cli("build", repository / PARTS[0], *words).json
    assert planned["download_bytes"] == sum((repository / part).stat().st_size for part in PARTS)
    for plan in ("generating", "training"):
        assert planned[plan]["device_bytes"] == built[plan]["device_bytes"]
    assert not mock_hub.downloads
