"""What `pagemoe train` offers around the training itself."""

import json
import shlex
import sys
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_support import cli, manifest_of, metrics_of, saved_tensors, text_file, train_words

import pagemoe
from pagemoe.checkpoint.manifest import commit_manifest, read_manifest
from support import assert_same_bits, load_stock, save_stock

ROWS = [{"prompt": f"Buoy {number}?", "completion": f"{number} m\x1b[2J"} for number in range(5)]


@pytest.fixture
def rows(tmp_path):
    return text_file(tmp_path, "".join(json.dumps(row) + "\n" for row in ROWS), "rows.jsonl")


def without_steps(words):
    at = words.index("--steps")
    return words[:at] + words[at + 2 :]


def test_epochs_count_passes_and_can_grow_on_resume(tiny, rows, tmp_path):
    words = without_steps(train_words(tiny, rows, tmp_path / "run", "--seq-len", 32))
    assert cli(*words, "--epochs", 0.8).json["step"] == 2
    assert cli(*words, "--epochs", 3, "--resume").json["step"] == 8
    assert "either --steps or --epochs" in cli(*words, "--epochs", 1, "--steps", 1).refusal
    assert "epochs" in cli(*words, "--epochs", "nan", "--resume").refusal


@pytest.mark.parametrize(
    ("name", "template"),
    [
        (
            "a.yaml",
            "\ufeffsource: {0}\r\ndata: [{1}]\r\nlr: 1e-2\r\nbatch_size: 2\r\n"
            "seq-len: 8\r\nepochs: 9\r\njson: yes\r\nworkdir:\r\n",
        ),
        ("a.toml", "source = '{0}'\ndata = '{1}'\nlr = 1e-2\nbatch_size = 2\nseq-len = 8\nsteps = 9\njson = true\n"),
    ],
)
def test_a_config_file_trains_as_its_flags_do_and_the_command_line_wins(tiny, tmp_path, name, template):
    text = text_file(tmp_path)
    config = text_file(tmp_path, template.format(tiny, text), name)
    expected = cli(*train_words(tiny, text, tmp_path / "flags")).json
    assert cli("train", "--config", config, "--out", tmp_path / "file", "--steps", 4).json["loss"] == expected["loss"]
    assert_same_bits(saved_tensors(tmp_path / "file"), saved_tensors(tmp_path / "flags"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batchsize: 2", "no option 'batchsize'; did you mean batch-size?"),
        ("steps: 1.5", "'1.5' is not a valid integer"),
        ("lr: 1\nlr: 2", "appears twice"),
        ("seq_len: 1\nseq-len: 2", "appears twice"),
        ("lr: [1, 2]", "takes one value"),
        ("- lr", "must map"),
        ("lr: [", "cannot read"),
        pytest.param("lr: " + "[" * 2000, "cannot read", id="deep"),
    ],
)
def test_a_bad_config_file_is_refused(tiny, rows, tmp_path, text, message):
    config = text_file(tmp_path, text, "a.yml")
    assert message in cli("train", tiny, "--data", rows, "--out", tmp_path / "run", "--config", config).refusal


def test_a_dry_run_counts_parameters_marks_the_loss_and_writes_nothing(rows, tmp_path):
    save_stock(source := tmp_path / "model", "gpt_oss")
    stock = dict(load_stock(source).named_parameters())
    words = train_words(source, rows, tmp_path / "run", "--seq-len", 32)
    found = cli(*words, "--dry-run")
    total = sum(tensor.numel() for tensor in stock.values())
    assert (found.json["trainable_parameters"], found.json["parameters"]) == (total, total)
    assert found.json["example"].startswith("Buoy 0?«0 m\\x1b[2J") and "\x1b" not in found.out
    experts = sum(tensor.numel() for name, tensor in stock.items() if ".mlp." in name)
    assert cli(*words, "--dry-run", "--trainable", "experts").json["trainable_parameters"] == experts
    assert not (tmp_path / "run").exists()

    said = cli(*words, "--trainable", "lora", "--steps", 1).err
    adapted = pagemoe.build_paged(tmp_path / "run", trainable="lora").state_dict()
    adapters = sum(tensor.numel() for name, tensor in adapted.items() if name.endswith(("_A", "_B")))
    assert f"Trainable parameters: {adapters:,} of {total + adapters:,}" in said and found.json["example"] in said


@pytest.mark.parametrize(("declared", "used"), [(0.9, 0.001), (0.01, 0.01)])
def test_the_default_balance_coefficient_is_gentle(tmp_path, declared, used):
    save_stock(source := tmp_path / "model", "gpt_oss", router_aux_loss_coef=declared)
    assert cli(*train_words(source, text_file(tmp_path), tmp_path / "run", "--steps", 1)).status == 0
    assert manifest_of(tmp_path / "run")["training"]["notes"]["recipe"]["balance_coef"] == used


def test_the_best_step_is_kept_through_a_resume_and_every_held_out_loss_is_printed(tiny, tmp_path):
    run, held_out = tmp_path / "run", text_file(tmp_path, "aaaa qzxj " * 9, "held.txt")
    more = ("--val-data", held_out, "--keep-best", "--eval-every", 1, "--schedule", "constant", "--lr", 0.03)
    words = train_words(tiny, text_file(tmp_path, "a" * 200), run, *more)
    first, second = cli(*words, "--steps", 1), cli(*words, "--steps", 12, "--resume")
    losses = {record["step"]: record["val_loss"] for record in metrics_of(run) if "val_loss" in record}
    best = min(losses, key=losses.get)
    assert 0 < best < 12 and (second.json["best_step"], second.json["best_val_loss"]) == (best, losses[best])
    assert all(f"Step {step}: held-out loss {loss:.4f}" in first.err + second.err for step, loss in losses.items())
    assert cli(*words, "--steps", 13, "--resume").json["best_step"] == best
    scored = cli("eval", run / "best", "--data", held_out, "--seq-len", 8, "--batch-size", 2, "--json").json
    assert scored["loss"] == pytest.approx(losses[best], rel=1e-5)
    assert cli("verify", run).status == cli("verify", run / "best").status == 0
    assert "needs held-out data" in cli(*train_words(tiny, held_out, tmp_path / "other", "--keep-best")).refusal


def test_dashboards_get_the_logs_values_and_one_run_across_a_resume(tiny, tmp_path, monkeypatch):
    started, logged = [], []
    board = SimpleNamespace(log=logged.append, finish=lambda: started.pop(0), define_metric=lambda *_, **__: None)
    names = set()

    def init(**options):
        started.append(options), names.add(options["id"])
        return board

    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=init, __spec__=object()))
    run, both = tmp_path / "run", ("--log-to", "tensorboard", "--log-to", "wandb")
    words = train_words(tiny, text_file(tmp_path), run, "--val-split", 0.1, *both)
    assert cli(*words, "--steps", 2).status == cli(*words, "--resume").status == 0
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    for name in ("loss", "val_loss"):
        expected = {record["step"]: record[name] for record in metrics_of(run) if name in record}
        assert {event.step: event.value for event in events.Scalars(name)} == pytest.approx(expected)
        assert {record["step"]: record[name] for record in logged if name in record} == expected
    assert len(names) == 1 and not started
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install '.[wandb]'" in cli(*words, "--resume").refusal


def test_a_run_that_learnt_a_table_as_prose_names_the_correction_and_goes_on(tiny, tmp_path):
    table, run = "Question,Answer\nDepth at buoy 1?,4 metres.\n", tmp_path / "run"
    assert cli(*train_words(tiny, text_file(tmp_path, table), run, "--steps", 1)).status == 0
    manifest = read_manifest(run)
    del manifest.training["notes"]["chat_rules"]  # as version 0.1.0 left it
    commit_manifest(run, manifest)
    data = text_file(tmp_path, "prompt,completion\nA?,B.\n", "rows.csv")
    refusal = cli(*train_words(tiny, data, run, "--resume")).refusal
    assert "read as rows, not as prose" in refusal
    assert cli(*shlex.split(refusal.partition("state: pagemoe ")[2])).json["step"] == 4 - 1


def test_eval_takes_columns(tiny, rows, tmp_path):
    table = text_file(tmp_path, "Q;A\n" + "".join(f"{row['prompt']};{row['completion']}\n" for row in ROWS), "a.csv")
    mapped = cli("eval", tiny, "--data", table, "--columns", "prompt=Q,completion=A", "--json").json
    assert mapped["loss"] == cli("eval", tiny, "--data", rows, "--json").json["loss"]
