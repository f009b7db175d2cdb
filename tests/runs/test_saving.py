"""`Trainer.save` and `Trainer.load`."""

import errno
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from training_support import (
    OwnModel,
    before_each_call,
    build,
    cli,
    in_child,
    logits_of,
    manifest_of,
    micro_batches,
    optimizer_state,
    saved_tensors,
    text_file,
    train,
    train_words,
    write_logits,
)

import pagemoe
from pagemoe.pager.errors import PagemoeError
from support import assert_same_bits, folder_bytes, snapshot


def own_trainer(optimizer="adamw", **options):
    return pagemoe.Trainer(OwnModel(**options), pagemoe.TrainConfig(lr=0.01, steps=6, optimizer=optimizer))


def own_step(trainer):
    trainer.train_step([{"x": torch.randn(3, 6)}])


def state_of(trainer):
    return snapshot(trainer.model), optimizer_state(trainer.optimizer), trainer.steps


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_your_own_module_continues_with_the_same_bits(tmp_path, optimizer):
    trainer = own_trainer(optimizer)
    for _ in range(3):
        own_step(trainer)
        trainer.save(tmp_path)
    trainer.close()
    own_step(trainer)
    own_step(trainer)
    other = own_trainer(optimizer, seed=1, resident=5)
    own_step(other)
    other.load(tmp_path)
    own_step(other)
    other.save(tmp_path)
    other.load(tmp_path)
    own_step(other)
    assert_same_bits(state_of(other), state_of(trainer))
    assert cli("verify", tmp_path).status == 0


@pytest.mark.parametrize(("options", "cause"), [({"width": 8}, "in this model"), ({"optimizer": "adafactor"}, "adamw")])
def test_a_run_of_another_shape_or_optimiser_is_refused_and_changes_nothing(tmp_path, options, cause):
    trainer = own_trainer()
    own_step(trainer)
    trainer.save(tmp_path)
    trainer.close()
    other = own_trainer(**options)
    before = state_of(other)
    with pytest.raises(PagemoeError, match=cause):
        other.load(tmp_path)
    assert_same_bits(state_of(other), before)
    trainer.load(tmp_path)


@pytest.mark.parametrize(("method", "cause"), [("lora", "LoRA settings"), ("all", "has changed")])
def test_loading_into_a_model_that_the_run_cannot_overwrite_is_refused(tiny, tmp_path, method, cause):
    trainer = train(build(tiny, "experts"), 1)
    trainer.save(tmp_path)
    trainer.close()
    with pytest.raises(PagemoeError, match=cause):
        train(build(tiny, method), 1).load(tmp_path)


def test_loading_a_mistyped_path_makes_no_folder(tmp_path):
    with pytest.raises(PagemoeError, match="holds no save"):
        own_trainer().load(tmp_path / "typo")
    assert not (tmp_path / "typo").exists()


def test_a_failed_save_keeps_the_last_one_and_does_not_break_the_next(tmp_path):
    def saved_state():
        other = own_trainer(seed=1)
        other.load(shutil.copytree(tmp_path / "run", tmp_path / "copy"))
        other.close()
        shutil.rmtree(tmp_path / "copy")
        return state_of(other)

    def fail(number, name, arguments):
        if number == moment:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    trainer, moment = own_trainer(resident=5), 0
    trainer.save(tmp_path / "run")
    while True:
        before = state_of(trainer)
        trainer.train_step([{"x": torch.eye(2, 6)}])
        try:
            with before_each_call(("fsync", "replace"), fail) as calls:
                trainer.save(tmp_path / "run")
            break
        except PagemoeError as error:
            assert "No space left" in str(error)
        assert_same_bits(saved_state(), state_of(trainer) if "replace" in calls[:-1] else before)
        trainer.save(tmp_path / "run")
        assert_same_bits(saved_state(), state_of(trainer))
        moment += 1
    assert moment >= 8


def test_a_fresh_process_gives_the_logits_of_dirty_and_evicted_experts(tiny_bf16, tmp_path):
    trainer = train(build(tiny_bf16, resident=5))
    assert 0 < len(trainer.model.pager.cache.weights.table.dirty) < len(trainer.model.pager.cache.weights.versions)
    trainer.save(tmp_path / "run")
    assert in_child(write_logits, tmp_path / "run", tmp_path / "logits.pt") == 0
    assert_same_bits(torch.load(tmp_path / "logits.pt"), logits_of(trainer.model))


def test_saving_over_the_run_that_a_model_reads_from_keeps_both_whole(tiny, tmp_path):
    first, unbroken = train(build(tiny), 1), train(build(tiny), 3)
    first.save(tmp_path)
    reader, expected = build(tmp_path, resident=1), snapshot(first.model)
    first.model.pager.close()
    trainer = train(build(tmp_path, resident=1), 0)
    trainer.load(tmp_path)
    for step in (1, 2):
        trainer.train_step(micro_batches(step))
        trainer.save(tmp_path)
    assert_same_bits(snapshot(build(tmp_path)), snapshot(unbroken.model))
    assert_same_bits(snapshot(reader), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/fd")
def test_a_resumed_run_keeps_no_removed_save_open(tiny, tmp_path, monkeypatch):
    def removed_files():
        with os.scandir("/proc/self/fd") as descriptors:
            targets = [str(Path(entry).readlink()) for entry in descriptors]
        return [target for target in targets if target.startswith(str(run)) and target.endswith("(deleted)")]

    def save_and_look(trainer, path):
        written = save(trainer, path)
        found.append(removed_files())
        return written

    data, run, save, found = text_file(tmp_path), tmp_path / "run", pagemoe.Trainer.save, []
    assert cli(*train_words(tiny, data, run, "--steps", 1)).json
    monkeypatch.setattr(pagemoe.Trainer, "save", save_and_look)
    assert cli(*train_words(run, data, run, "--resume", "--save-every", 1)).json
    assert found == [[]] * 3


def test_a_save_writes_only_the_experts_that_changed(tmp_path):
    experts = pagemoe.PagedExperts(num_experts=16, hidden_size=64, kind="linear", resident=2)
    trainer, page, sizes = pagemoe.Trainer(experts), 64 * 64 * 4, []
    for routed in (range(16), [3], [4, 5], range(6, 15)):
        index = torch.tensor(routed)[:, None]
        trainer.backward(trainer(torch.ones(len(index), 64), index, torch.ones(index.shape)).sum())
        trainer.step()
        sizes.append(trainer.save(tmp_path) // (3 * page))  # a weight and two moments
        saved = saved_tensors(tmp_path)
        assert_same_bits(torch.stack([saved["weights", 0, f"{e}.proj"] for e in range(16)]), snapshot(experts)["proj"])
    assert sizes == [16, 1, 2, 13]  # the last also moves the 4 pages still current in the first file
    assert sum(path.stat().st_size for path in (tmp_path / "pages").iterdir()) < 17 * 3 * page


def test_experts_top_never_writes_the_other_experts(tiny, tmp_path):
    assert cli(*train_words(tiny, text_file(tmp_path), tmp_path / "run", "--experts-top", 2, "--resident", 1)).json
    manifest, source, trained = manifest_of(tmp_path / "run"), snapshot(build(tiny)), snapshot(build(tmp_path / "run"))
    for layer, record in manifest["training"]["pagers"][0].items():
        name = f"model.layers.{layer}.mlp.experts.down_proj"
        changed = (source[name] != trained[name]).flatten(1).any(1).nonzero().flatten().tolist()
        files = [file for file in manifest["files"].values() if file["held"] and file["layer"] == int(layer)]
        assert len(changed) == 2 and changed == record["chosen"]
        assert [(file["experts"], file["held"]) for file in files] == [(changed, 2)] * 2


def test_experts_top_spills_no_other_expert(tiny):
    model = build(tiny, resident=1)
    for layer in model.pager.layers.values():
        model.pager.cache.train_only(layer.index, {0, 1, 2, 3})
    train(model)
    for pool in (model.pager.cache.weights, model.pager.cache.state, model.pager.cache.gradients.pool):
        assert pool.store._places and all(expert < 4 for _, expert in pool.store._places)


def test_a_second_writer_is_refused_until_the_first_closes(tiny, tmp_path):
    first, second, run = train(build(tiny), 1), train(build(tiny), 2), tmp_path / "run"
    first.save(run)
    before = folder_bytes(run)
    for action in (second.save, second.load):
        with pytest.raises(PagemoeError, match="another trainer"):
            action(run)
    assert "another trainer" in cli(*train_words(tiny, text_file(tmp_path), run, "--resume")).refusal
    first.close()
    with pytest.raises(PagemoeError, match="already holds a run"):
        second.save(run)
    assert folder_bytes(run) == before
    second.load(run)
    assert second.steps == 1


def test_a_module_with_one_output_is_saved_and_continues(tmp_path):
    first, second = (pagemoe.Trainer(torch.nn.Linear(3, 1)) for _ in range(2))
    batch = {"input": torch.ones(3)}
    first.train_step([batch])
    first.save(tmp_path)
    first.close()
    second.load(tmp_path)
    for trainer in (first, second):
        trainer.train_step([batch])
    assert_same_bits(second.model.state_dict(), first.model.state_dict())
