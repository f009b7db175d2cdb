"""Files that change, vanish or cannot all be open while a command uses them."""

import shutil
from pathlib import Path

import pytest
from training_support import build, cli, logits_of, micro_batches, text_file, train, train_words

from pagemoe.pager.errors import PagemoeError
from pagemoe.tools import verify
from pagemoe.training.trainer import Trainer
from support import assert_same_bits, folder_bytes, save_stock


def change(source, how):
    path = source / "model.safetensors"
    data = path.read_bytes()[:-4] + b"\0\0\0\0"
    if how == "replaced":
        path.unlink()
    with path.open("r+b" if path.exists() else "wb") as file:
        file.write(data)


def saved_files(run):
    return {path: data for path, data in folder_bytes(run).items() if path.name != "metrics.jsonl"}


@pytest.mark.parametrize(("how", "resident"), [("in place", "2"), ("in place", "100%"), ("replaced", "2")])
def test_a_source_that_changes_under_training_is_an_error_and_the_save_stays(
    tiny, tmp_path, monkeypatch, how, resident
):
    source, run, real, saved = shutil.copytree(tiny, tmp_path / "source"), tmp_path / "run", Trainer.train_step, {}

    def step(trainer, batches):
        if trainer.steps == 2:
            saved.update(saved_files(run))
            change(source, how)
        return real(trainer, batches)

    monkeypatch.setattr(Trainer, "train_step", step)
    words = train_words(source, text_file(tmp_path), run, "--save-every", 2, "--resident", resident)
    outcome = cli(*words, "--trainable", "lora")
    assert outcome.status == 1 and "model.safetensors changed while it was in use" in outcome.err.splitlines()[-1]
    assert saved and saved_files(run) == saved


def test_a_source_that_changes_gives_no_logits_and_no_export(tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "source")
    model = build(source, resident=2)
    change(source, "in place")
    for use in (lambda: logits_of(model), lambda: model.save_pretrained(tmp_path / "out")):
        with pytest.raises(PagemoeError, match="changed while it was in use"):
            use()
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize("during", ["open_saved", "check_identity", "_read_whole"])
def test_a_run_that_is_saved_again_while_it_is_verified_is_healthy(tiny, tmp_path, monkeypatch, during):
    trainer, real = train(build(tiny), 1), getattr(verify, during)
    trainer.save(tmp_path / "run")

    def after_a_save(*arguments):
        if trainer.steps == 1:
            trainer.train_step(micro_batches(1))
            trainer.save(tmp_path / "run")
        return real(*arguments)

    monkeypatch.setattr(verify, during, after_a_save)
    found = verify.verify(tmp_path / "run")
    assert (trainer.steps, found.problems) == (2, []) and found.tensors > 50


def test_more_shards_than_may_be_open_at_once(tmp_path):
    resource = pytest.importorskip("resource")
    before, limit = resource.getrlimit(resource.RLIMIT_NOFILE), 2 * len(list(Path("/dev/fd").iterdir())) + 40
    source, whole = (save_stock(tmp_path / str(n), shard=n, num_hidden_layers=limit // 12 + 1) for n in (1, "1GB"))
    assert len(list(source.glob("*.safetensors"))) > limit
    expected = logits_of(build(whole))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        assert_same_bits(logits_of(build(source, resident=3)), expected)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
