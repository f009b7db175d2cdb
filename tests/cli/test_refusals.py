"""A mistake gets one line and a non-zero exit, and no file is touched."""

import shlex
import shutil

import pytest
from safetensors.torch import load_file, save_file
from training_support import cli, manifest_of, text_file, train_words

from pagemoe.checkpoint.byte_tokenizer import byte_tokenizer
from pagemoe.training import setup as job
from pagemoe.units import format_size
from support import folder_bytes

EXPERT, TRUNK = "model.layers.1.mlp.experts.3.down_proj.weight", "model.layers.0.self_attn.q_proj.weight"


def refusal_leaving(folder, *words):
    before = folder_bytes(folder), sorted(folder.rglob("*"))
    line = cli(*words).refusal
    assert (folder_bytes(folder), sorted(folder.rglob("*"))) == before
    return line


def commands(source, folder):
    data = text_file(folder)
    return {
        "build": ["build", source],
        "generate": ["generate", source, "--prompt", "a", "--max-new-tokens", 2],
        "eval": ["eval", source, "--data", data, "--seq-len", 64],
        "train": train_words(source, data, folder / "run"),
        "export": ["export", source, "--out", folder / "out"],
    }


def fitting_command(line):
    words = shlex.split(line.partition("this fits: ")[2])
    assert words[0] == "pagemoe", line
    return words[1:]


@pytest.mark.parametrize("damage", ["truncated", "header", EXPERT, TRUNK])
def test_a_damaged_checkpoint(tiny, tmp_path, damage):
    source = shutil.copytree(tiny, tmp_path / "source")
    path, cause = source / "model.safetensors", "model.safetensors"
    if damage in (EXPERT, TRUNK):
        save_file({name: tensor for name, tensor in load_file(tiny / path.name).items() if name != damage}, path)
        cause = TRUNK if damage == TRUNK else "down_proj"
    else:
        data = path.read_bytes()
        path.write_bytes(data[:-100] if damage == "truncated" else data[:8] + b"[" + data[9:])
    for words in (*commands(source, tmp_path).values(), ["verify", source]):
        assert cause in refusal_leaving(tmp_path, *words)


@pytest.mark.parametrize("budget", ["--device-memory", "--host-memory"])
@pytest.mark.parametrize("command", ["build", "generate", "eval", "train", "export"])
def test_an_impossible_budget_prints_a_command_that_runs(tiny, tmp_path, command, budget):
    line = refusal_leaving(tmp_path, *commands(tiny, tmp_path)[command], "--device", "cpu", budget, "1KiB")
    assert cli(*fitting_command(line)).status == 0


def test_a_batch_too_large_for_the_budget_is_offered_in_parts(tiny, tmp_path):
    words = train_words(tiny, text_file(tmp_path), tmp_path / "run", "--batch-size", 16, "--seq-len", 64, "--steps", 1)
    fitting = fitting_command(refusal_leaving(tmp_path, *words, "--device-memory=4MiB"))
    assert "--grad-accum" in fitting and "--device-memory=4MiB" in fitting
    assert cli(*fitting).json["step"] == 1


def test_a_run_too_large_for_the_disk_prints_a_command_that_fits(tiny, tmp_path, monkeypatch):
    words, offered = train_words(tiny, text_file(tmp_path), tmp_path / "run", "--resident", 1, "--steps", 1), []
    for free in (800_000, 520_000, 400_000):
        monkeypatch.setattr(job, "free_disk", lambda _, free=free: free)
        line = refusal_leaving(tmp_path, *words)
        assert f"only {format_size(free)} is free" in line
        offered.append(fitting_command(line)[len(words) :])
        assert cli(*fitting_command(line)).json["step"] == 1
        assert sum(record["size"] for record in manifest_of(tmp_path / "run")["files"].values()) < free
        shutil.rmtree(tmp_path / "run")
    assert "adafactor" in offered[0] and "--step-in-backward" in offered[1] and "lora" in offered[2]
    monkeypatch.setattr(job, "free_disk", lambda _: 1000)
    assert "free some space" in refusal_leaving(tmp_path, *words)


@pytest.mark.parametrize(
    ("name", "text"), [("empty.txt", ""), ("blank.jsonl", "\n\n"), ("bad.jsonl", '{"text": "a"}\n{')]
)
def test_empty_or_bad_data(tiny, tmp_path, name, text):
    data = text_file(tmp_path, text, name)
    for words in (train_words(tiny, data, tmp_path / "run"), ["eval", tiny, "--data", data]):
        assert name in refusal_leaving(tmp_path, *words)


def test_a_refused_demo_leaves_nothing(tmp_path):
    data = text_file(tmp_path, "")
    assert "no data" in refusal_leaving(tmp_path, "demo", "--data", data, "--out", tmp_path / "demo")


@pytest.mark.parametrize("taken", ["folder", "file", "source"])
def test_an_existing_output(tiny, tmp_path, taken):
    source, data = shutil.copytree(tiny, tmp_path / "source"), text_file(tmp_path)
    out = {"folder": tmp_path, "file": data, "source": source}[taken]
    for words in (
        ["create", out],
        ["demo", "--out", out],
        ["export", source, "--out", out],
        train_words(source, data, out),
        train_words(source, data, out, "--resume"),
    ):
        assert "already exists" in refusal_leaving(tmp_path, *words)


def test_a_run_continues_only_with_resume_and_as_it_began(tiny, tiny_bf16, tmp_path):
    data, run = text_file(tmp_path), tmp_path / "run"
    words = train_words(tiny, data, run, "--steps", 1)
    assert cli(*words).json
    assert "--resume" in refusal_leaving(tmp_path, *words)
    for flag, value in (("--lr", 0.5), ("--trainable", "lora"), ("--seed", 1), ("--dtype", "bfloat16")):
        assert f"began with {flag}" in refusal_leaving(tmp_path, *words, "--resume", flag, value)
    other = text_file(tmp_path, "Other words.", "other.txt")
    assert "not the data" in refusal_leaving(tmp_path, *train_words(tiny, other, run, "--resume"))
    assert "has changed" in refusal_leaving(tmp_path, *train_words(tiny_bf16, data, run, "--resume"))


@pytest.mark.parametrize(
    "options",
    [
        ("--steps", 0),
        ("--lr", "nan"),
        ("--max-grad-norm", "nan"),
        ("--val-split", "nan"),
        ("--resident", "lots"),
        ("--device", "abacus"),
        ("--grad-accum", 3),
        ("--grad-accum", 2, "--step-in-backward"),
        ("--data", "absent.txt"),
        ("--lora-rank", 4),
        ("--no-such-flag",),
    ],
    ids=str,
)
def test_a_bad_training_flag(tiny, tmp_path, options):
    refusal_leaving(tmp_path, *train_words(tiny, text_file(tmp_path), tmp_path / "run", *options))


@pytest.mark.parametrize(("options", "cause"), [((), "in a row"), (("--step-in-backward",), "cannot undo")])
def test_a_diverging_run_stops_and_points_to_the_last_save(tiny, tmp_path, options, cause):
    run = tmp_path / "run"
    done = cli(*train_words(tiny, text_file(tmp_path), run, "--lr", 1e30, "--save-every", 1, "--steps", 9, *options))
    line = done.err.splitlines()[-1]
    assert done.status == 1 and cause in line
    assert f"the last save is step {manifest_of(run)['training']['steps']} in {run}" in line


def test_a_token_that_the_model_lacks_is_named_and_never_used_as_padding(tiny, tmp_path):
    source, tokenizer = shutil.copytree(tiny, tmp_path / "source"), byte_tokenizer()
    tokenizer.add_tokens(["<a>", "<b>", "<c>", "<beyond>"])
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(source)
    assert cli(*commands(source, tmp_path)["eval"]).status == 0
    data = text_file(tmp_path, "a <beyond> b", "beyond.txt")
    for words in (train_words(source, data, tmp_path / "run"), ["generate", source, "--prompt", "<beyond>"]):
        assert "'<beyond>' has id 260" in refusal_leaving(tmp_path, *words)


def test_sampling_from_scores_that_are_not_finite(tiny, tmp_path):
    path = shutil.copytree(tiny, tmp_path / "source") / "model.safetensors"
    tensors = load_file(tiny / path.name)
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] * float("nan")}, path)
    assert "not finite" in cli("generate", path.parent, "--prompt", "a", "--temperature", 1, "--device", "cpu").refusal


@pytest.mark.parametrize("command", ["train", "build"])
def test_an_absurd_batch_is_refused_before_it_is_planned(tiny, tmp_path, command):
    words = [*commands(tiny, tmp_path)[command], "--batch-size", 10**8, "--grad-accum", 10**8]
    assert "65536 is the most" in refusal_leaving(tmp_path, *words)
