"""What each command does when all is well."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from training_support import TEXT, build, cli, metrics_of, text_file, train_words

from support import assert_same_bits, folder_bytes, load_stock, snapshot

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
COMMANDS = ("demo", "create", "build", "generate", "train", "eval", "export", "verify", "report")


@pytest.fixture(scope="module")
def chatty(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("chat") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def test_help_lists_every_command_without_importing_torch():
    script = f"""
import sys
from pagemoe.cli.main import main
for words in [[], *([name] for name in {COMMANDS})]:
    try:
        main([*words, "--help"])
    except SystemExit as stop:
        assert not stop.code
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert all(f"Usage: pagemoe {name}" in done.stdout for name in COMMANDS)


def test_create_writes_a_seeded_checkpoint_that_stock_transformers_loads(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert cli("create", tmp_path / name, "--layers", 1, "--seed", seed, "--json").json["bytes_written"] > 0
    assert folder_bytes(tmp_path / "a") == folder_bytes(tmp_path / "b") != folder_bytes(tmp_path / "c")
    stock, report = load_stock(tmp_path / "a", output_loading_info=True)
    assert not any(report.values()) and len(stock.model.layers) == 1
    assert_same_bits(snapshot(build(tmp_path / "a")), snapshot(stock))


def test_build_prints_the_plans_for_generating_and_training(tiny):
    shown = cli("build", tiny, "--resident", "25%").out
    assert all(word in shown for word in ("Generating", "Training", "(4 slots)", "Disk", "a step"))
    full, lora = (cli("build", tiny, "--resident", 3, "--trainable", m, "--json").json for m in ("all", "lora"))
    assert (full["experts"], full["generating"]["slots"]) == (16, 3)
    assert 0 < lora["training"]["save_bytes"] < full["training"]["save_bytes"]


def test_eval_gives_the_stock_models_loss(tiny, tmp_path):
    text, stock = TEXT[:150] + "é", load_stock(tiny)
    ids = torch.tensor([*text.encode(), 256])
    windows = [ids[start : start + 33][None] for start in range(0, len(ids) - 1, 32)]
    nats = sum(stock(window, labels=window).loss.item() * (window.shape[1] - 1) for window in windows)
    found = cli("eval", tiny, "--data", text_file(tmp_path, text), "--seq-len", 32, "--resident", 2, "--json").json
    assert found["tokens"] == len(ids) - 1
    assert found["loss"] == pytest.approx(nats / found["tokens"], abs=1e-5)
    assert found["perplexity"] == pytest.approx(math.exp(found["loss"]))
    assert found["bits_per_byte"] == pytest.approx(nats / math.log(2) / (len(text.encode()) - 1), abs=1e-5)


def test_train_reports_logs_and_leaves_a_run_that_other_commands_read(tiny, tmp_path):
    run, held_out = tmp_path / "run", text_file(tmp_path, TEXT[:80], "held-out.txt")
    options = ("--steps", 6, "--val-data", held_out, "--eval-every", 3, "--save-every", 4, "--resident", 2)
    done = cli(*train_words(tiny, text_file(tmp_path), run, *options))
    found, records = done.json, metrics_of(run)
    assert found["step"] == 6 and found["val_loss"] < found["initial_val_loss"]
    assert all(found[key] > 0 for key in ("tok_s", "bytes_written", "peak_rss_mib"))
    assert "Disk: needs" in done.err and "a step" in done.err and "in all" in done.err
    assert [record["step"] for record in records if "val_loss" in record] == [0, 3, 6]
    assert [record["step"] for record in records if "loss" in record] == [1, 2, 3, 4, 5, 6]
    assert [record["step"] for record in records if record.get("saved_bytes")] == [4, 6]
    assert (records[-3]["loss"], records[-1]["val_loss"]) == (found["loss"], found["val_loss"])
    scored = cli("eval", run, "--data", held_out, "--seq-len", 8, "--json").json
    assert scored["loss"] == pytest.approx(found["val_loss"], abs=1e-6)
    assert cli("generate", run, "--prompt", "Line", "--max-new-tokens", 2, "--json").json["token_ids"]
    assert transformers.AutoTokenizer.from_pretrained(run)("a")["input_ids"] == [97]
    assert cli(*train_words(tiny, tmp_path / "text.txt", run, *options, "--resume")).json["loss"] == found["loss"]
    assert [record for record in metrics_of(run) if "loss" in record] == [r for r in records if "loss" in r]


def test_grad_accum_splits_a_batch_without_changing_it(tiny, tmp_path):
    found = []
    for parts in (1, 2):
        options = ("--batch-size", 3, "--grad-accum", parts, "--balance-coef", 0, "--steps", 1)
        assert cli(*train_words(tiny, text_file(tmp_path), tmp_path / str(parts), *options)).json
        record = metrics_of(tmp_path / str(parts))[0]
        found.append({key: record[key] for key in ("loss", "grad_norm", "tokens")})
    assert found[0] == pytest.approx(found[1], rel=1e-5)


def test_training_on_a_chat_teaches_its_reply_and_its_end(chatty, tmp_path):
    reply, data = "é😀\r\nok", tmp_path / "chat.jsonl"
    data.write_text(json.dumps({"prompt": "Hi", "completion": reply}))
    options = ("--steps", 50, "--batch-size", 1, "--seq-len", 40)
    assert cli(*train_words(chatty, data, tmp_path / "run", *options)).json
    assert cli("generate", tmp_path / "run", "--prompt", "Hi", "--json").json["token_ids"] == [*reply.encode(), 256]
    # The prompt and the reply must both survive a locale that can encode neither.
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": "cp1252"}
    prompt = b"<user>Hi<|endoftext|><assistant>" + reply[0].encode()
    words = [sys.executable, "-m", "pagemoe", "generate", tmp_path / "run", "--raw", "--prompt", prompt]
    assert subprocess.run(words, env=os.environ | locale, capture_output=True).stdout == f"{reply[1:]}\n".encode()


def test_the_demo_trains_with_most_experts_on_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = cli("demo", "--steps", 3, "--data", text_file(tmp_path, TEXT * 3), "--json")
    assert done.json["val_loss"] < done.json["initial_val_loss"] and done.json["slots"] == 16
    assert "Before training:" in done.out and "After training:" in done.out
    assert cli("verify", done.json["run"]).status == 0 and done.json["run"].startswith("weights")
    report = Path(done.json["run"], "report.html")
    assert report.exists() and str(report) in done.err.splitlines()[-1]


def with_settings(source, folder, name, **settings):
    path = shutil.copytree(source, folder) / name
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return folder


def test_a_config_that_asks_for_router_logits_changes_no_loss_or_weight(tiny, tmp_path):
    asking = with_settings(tiny, tmp_path / "model", "config.json", output_router_logits=True)
    found = []
    for source, run in ((tiny, tmp_path / "plain"), (asking, tmp_path / "asking")):
        summary = cli(*train_words(source, text_file(tmp_path), run, "--steps", 1, "--val-split", 0.05)).json
        found.append((summary["loss"], summary["initial_val_loss"], summary["val_loss"]))
    assert found[0] == found[1]
    model = build(asking)
    with mock.patch.object(model.fused_decoding, "forward", return_value=None) as fused:
        model.generate(torch.tensor([[1]]), max_new_tokens=2, min_new_tokens=2)
    assert fused.call_count == 2 and model(torch.tensor([[1]])).router_logits


def test_a_tilde_that_the_shell_left_alone_is_the_home_folder(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cli(*train_words(tiny, text_file(tmp_path), "~/run", "--steps", 1)).json
    assert metrics_of(tmp_path / "run")
