"""The commands on several ranks, their runs, and ranks that fail."""

import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch.distributed as dist
from distributed_support import LOOPBACK, PATIENCE, Died, Stack, held_experts, own_part, refusal, rows
from training_support import (
    DISK_CALLS,
    before_each_call,
    cli,
    manifest_of,
    metrics_of,
    saved_tensors,
    text_file,
    train_words,
)

import pagemoe
from pagemoe.options import Recipe
from pagemoe.tools.verify import verify
from pagemoe.training.trainer import Trainer
from support import assert_same_bits, assert_within, save_stock, snapshot

MIX = ("--expert-parallel", 2, "--lanes", 2, "--zero-stage", 2)
SHORT_TIMEOUT = 4
TRAIN_CONFIG = Recipe.train_config


def command(*words):
    """With the eps at which weights can be compared, for which there is no flag."""

    def train_config(recipe):
        return pagemoe.TrainConfig(**vars(TRAIN_CONFIG(recipe)) | {"eps": 1e-4})

    with mock.patch.object(Recipe, "train_config", train_config):
        return cli(*words)


def words_for(source, folder, out, *more):
    sizes = ("--batch-size", 5, "--grad-accum", 2, "--resident", 3, "--balance-coef", 0.1, "--z-coef", 0.01)
    return train_words(source, text_file(folder), folder / out, *sizes, "--schedule", "constant", *more)


def first_only(outcomes):
    assert [(each.status, each.out, each.err) for each in outcomes[1:]] == [(0, "", "")] * (len(outcomes) - 1)
    return outcomes[0].json


def assert_same_run(found, expected):
    tensors = [{k: v for k, v in saved_tensors(run).items() if "random" not in k[2]} for run in (found, expected)]
    assert_within(*tensors, 1e-5)
    for key in ("steps", "pagers", "trunk_steps"):
        assert manifest_of(found)["training"][key] == manifest_of(expected)["training"][key]
    assert verify(found).problems == []
    assert {path.name for path in (found / "pages").iterdir()} == manifest_of(found)["files"].keys()


@pytest.mark.parametrize(
    ("size", "flags", "recipe"),
    [(2, ("--expert-parallel", 2), ("--experts-top", 3)), (4, MIX, ()), (2, (), ("--trainable", "lora"))],
    ids=str,
)
def test_train_saves_the_run_of_one_process(worlds, tiny, tmp_path, size, flags, recipe):
    more = ("--val-split", 0.1, "--save-every", 2, *recipe)
    expected = command(*words_for(tiny, tmp_path, "alone", *more)).json
    found = first_only(worlds[size](command, *words_for(tiny, tmp_path, "run", *more, *flags)))
    for key in ("step", "loss", "val_loss", "initial_val_loss"):
        assert found[key] == pytest.approx(expected[key], abs=1e-5)
    keys = {"slots", "hit_rate", "bytes_read", "stall_seconds", "peak_rss_mib", "bytes_written"}
    assert len(found["ranks"]) == size and all(keys <= rank.keys() for rank in found["ranks"])
    assert_same_run(tmp_path / "run", tmp_path / "alone")
    logs = [[(line["step"], line.get("tokens")) for line in metrics_of(tmp_path / run)] for run in ("run", "alone")]
    assert logs[0] == logs[1]
    scored = cli("eval", tmp_path / "run", "--data", tmp_path / "text.txt", "--json").json["loss"]
    assert scored == pytest.approx(
        cli("eval", tmp_path / "alone", "--data", tmp_path / "text.txt", "--json").json["loss"]
    )


def test_a_run_resumes_at_any_world_size(worlds, tiny, tmp_path):
    """Few tokens leave some experts idle, so saves keep files that ranks of another world wrote."""
    small = ("--batch-size", 2, "--grad-accum", 1, "--seq-len", 1)
    command(*words_for(tiny, tmp_path, "alone", *small, "--steps", 6))
    stages = [
        (2, ("--expert-parallel", 2, "--zero-stage", 1)),
        (1, ()),
        (4, MIX),
        (4, ("--expert-parallel", 4)),
        (2, ()),
    ]
    carried = set()
    for steps, (size, flags) in enumerate([*stages, (1, ())], 1):
        words = words_for(tiny, tmp_path, "run", *small, "--resume", "--steps", steps, *flags)
        assert first_only(worlds[size](command, *words) if size > 1 else [command(*words)])["step"] == steps
        carried |= {size for name in manifest_of(tmp_path / "run")["files"] if int(name[:6]) < steps}
    assert carried >= {2, 4}
    assert_same_run(tmp_path / "run", tmp_path / "alone")


def own_run(folder, layout, steps, seed):
    model = Stack(seed=seed, jitter=0.2)
    ranks = pagemoe.distribute(model, **layout)
    trainer = pagemoe.Trainer(model, pagemoe.TrainConfig(lr=0.01))
    if folder.exists():
        trainer.load(folder)
    while trainer.steps < steps:
        trainer.train_step([ranks.share(rows(24, trainer.steps))])
    trainer.save(folder)
    trainer.close()
    return snapshot(model), held_experts(model, ranks)


def test_a_model_of_ones_own_resumes_bit_for_bit_with_each_ranks_noise_and_loads_in_one_process(worlds, tmp_path):
    layout = {"expert_parallel": 4, "lanes": 2, "zero_stage": 1}
    unbroken = worlds[4](own_run, tmp_path / "unbroken", layout, 4, 0)
    worlds[4](own_run, tmp_path / "run", layout, 2, 0)
    resumed = worlds[4](own_run, tmp_path / "run", layout, 4, 1)
    assert_same_bits([weights for weights, _ in resumed], [weights for weights, _ in unbroken])
    trainer = pagemoe.Trainer(Stack(seed=2))
    trainer.load(tmp_path / "run")
    for weights, held in unbroken:
        assert_same_bits(weights, own_part(snapshot(trainer.model), held))


@pytest.mark.parametrize("flags", [("--expert-parallel", 4), MIX[:4]], ids=str)
def test_eval_gives_the_loss_of_one_process(worlds, tiny, tmp_path, flags):
    words = ("eval", tiny, "--data", text_file(tmp_path), "--seq-len", 50, "--batch-size", 3, "--json")
    found, expected = first_only(worlds[4](command, *words, *flags)), cli(*words).json
    assert (found["tokens"], found["loss"]) == (expected["tokens"], pytest.approx(expected["loss"], abs=1e-6))


@pytest.mark.parametrize(("size", "shares"), [(2, 2), (4, 2)])
def test_generate_gives_the_tokens_of_one_process_and_each_rank_reads_its_share(worlds, tiny, size, shares):
    words = (
        "generate",
        tiny,
        "--prompt",
        "The quick",
        "--max-new-tokens",
        12,
        "--temperature",
        1,
        "--seed",
        3,
        "--json",
    )
    found, expected = first_only(worlds[size](command, *words, "--expert-parallel", shares)), cli(*words).json
    assert found["token_ids"] == expected["token_ids"]
    assert [rank["bytes_read"] for rank in found["ranks"]] == [expected["bytes_read"] // shares] * size


def dying(words, where):
    """The last rank is killed in the third step, or with the files of its second save written and not committed."""
    update, fsync = Trainer._update, os.fsync

    def die_in_step(trainer):
        if trainer.steps == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return update(trainer)

    def die_in_save(descriptor):
        fsync(descriptor)
        if any(words[words.index("--out") + 1].glob("pages/000002-trunk-state-*-1.*")):
            os.kill(os.getpid(), signal.SIGKILL)

    faults = {"step": mock.patch.object(Trainer, "_update", die_in_step), "save": mock.patch("os.fsync", die_in_save)}
    if dist.get_rank() == 1:
        faults[where].start()
    return command(*words)


@pytest.mark.parametrize("where", ["step", "save"])
def test_a_killed_rank_ends_the_job_and_the_run_resumes_from_its_last_save(worlds, tmp_path, where):
    source = save_stock(tmp_path / "source", attention_dropout=0.2)
    flags = ("--expert-parallel", 2, "--save-every", 2, "--resume")
    first_only(worlds[2](command, *words_for(source, tmp_path, "unbroken", *flags)))
    words = words_for(source, tmp_path, "run", *flags)
    survivor, killed = worlds[2](dying, words, where)  # the wait for an answer is far shorter than --rank-timeout
    assert killed is Died
    assert survivor.status == 1
    assert survivor.err.splitlines()[-1].startswith("error: lost contact with another rank")
    assert manifest_of(tmp_path / "run")["training"]["steps"] == 2
    assert verify(tmp_path / "run").problems == []
    first_only(worlds[2](command, *words))
    assert_same_bits(saved_tensors(tmp_path / "run"), saved_tensors(tmp_path / "unbroken"))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def beside_a_silent_rank():
    model = Stack()
    if pagemoe.distribute(model, expert_parallel=2, timeout=SHORT_TIMEOUT).rank:
        time.sleep(2 * PATIENCE)
    start = time.monotonic()
    return refusal(model, **rows(4, 0)), time.monotonic() - start


def test_a_silent_rank_ends_the_job_after_the_timeout(worlds):
    [(message, waited)] = worlds[2](beside_a_silent_rank, wait_for=1)
    assert message.startswith("lost contact with another rank")
    assert waited >= SHORT_TIMEOUT - 0.1


def signalled(words):
    update = Trainer._update

    def interrupted(trainer):
        if trainer.steps == 1 and dist.get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)
        return update(trainer)

    with mock.patch.object(Trainer, "_update", interrupted):
        return command(*words)


def test_a_signal_to_one_rank_saves_and_stops_them_all(worlds, tiny, tmp_path):
    first, second = worlds[2](signalled, words_for(tiny, tmp_path, "run", "--expert-parallel", 2))
    assert (first.json["step"], first.json["interrupted"], second.status) == (2, True, 143)
    assert manifest_of(tmp_path / "run")["training"]["steps"] == 2


def failing_saves(folder, rank):
    """Each write, sync and rename of one rank's save fails in turn."""
    model = Stack((2,))
    ranks = pagemoe.distribute(model, expert_parallel=2, zero_stage=1)
    trainer, states = pagemoe.Trainer(model), []
    trainer.train_step([rows(8, 0)])
    trainer.save(folder)
    trainer.train_step([rows(8, 1)])
    for moment in range(100):

        def fail(number, *_, moment=moment):
            if ranks.rank == rank and number == moment:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        try:
            with before_each_call(DISK_CALLS[:3], fail):
                trainer.save(folder)
            return states, snapshot(model), held_experts(model, ranks)
        except ValueError as error:
            states.append((str(error), manifest_of(folder)["training"]["steps"], verify(folder).problems))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_save_that_fails_on_one_rank_fails_on_all_and_leaves_a_whole_save(worlds, tmp_path, rank):
    found = worlds[2](failing_saves, tmp_path / "run", rank)
    trainer = pagemoe.Trainer(Stack((2,), seed=1))
    shutil.copytree(tmp_path / "run", tmp_path / "copy")  # the ranks may still hold the lock
    trainer.load(tmp_path / "copy")
    for states, weights, held in found:
        messages, steps, problems = zip(*states, strict=True)
        assert len(messages) > 10 and all("No space left on device" in message for message in messages)
        assert set(steps[:-1]) == {1}  # rank 0's last sync comes after the commit
        assert not any(problems)
        assert_same_bits(weights, own_part(snapshot(trainer.model), held))


def differing(words, extra):
    return command(*words, *extra[dist.get_rank()])


def test_ranks_that_were_started_differently_are_refused(worlds, tiny, tmp_path):
    words, other = words_for(tiny, tmp_path, "run"), text_file(tmp_path, "Other words entirely.", "other.txt")
    for extra, cause in (
        (("--lr", 0.02), "differ in their --lr (0.01 and 0.02)"),
        (("--data", other), "differ in their --data"),
        (("--data", tmp_path / "absent.txt"), "absent.txt"),
        (("--out", tmp_path / "elsewhere"), "rank 1 does not see rank 0's run folder"),
    ):
        assert all(cause in outcome.refusal for outcome in worlds[2](differing, words, [(), extra]))
    assert not (tmp_path / "run" / "pagemoe-run.json").exists()


def test_the_flags_need_torchrun(tiny, tmp_path):
    assert "torchrun --nproc-per-node 2" in cli(*words_for(tiny, tmp_path, "run", "--expert-parallel", 2)).refusal


def test_under_torchrun_each_of_two_ranks_moves_about_half_of_the_bytes(tiny, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        launch = ("--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1])
    words = words_for(tiny, tmp_path, "run", "--resident", "25%", "--expert-parallel", 2)
    done = subprocess.run(
        [str(word) for word in (sys.executable, "-m", "torch.distributed.run", *launch, "-m", "pagemoe", *words)],
        env=os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    [found], expected = (
        map(json.loads, done.stdout.splitlines()),
        cli(*words_for(tiny, tmp_path, "alone", "--resident", "25%")).json,
    )
    assert found["loss"] == pytest.approx(expected["loss"], abs=1e-4)
    assert all(rank["bytes_read"] <= 0.6 * expected["bytes_read"] for rank in found["ranks"])
