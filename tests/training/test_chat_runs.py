"""What a run that is tuned on chats keeps: where to stop, and which rules made its tokens."""

import json
import shlex
import shutil

import pytest
import torch
from training_support import cli

import pagemoe
from pagemoe.chat.normaliser import _ROLES
from pagemoe.checkpoint.folder import load_tokenizer
from pagemoe.training.trainer import Trainer
from support import load_stock

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
USER, ANSWER = {"role": "user", "content": "Lamp?"}, {"role": "assistant", "content": "Green."}


@pytest.fixture
def base(tiny, tmp_path):
    """Its template closes a turn with a token that is not its EOS."""
    folder, tokenizer = shutil.copytree(tiny, tmp_path / "base"), load_tokenizer(tiny)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(folder)
    return folder


def write(path, *messages):
    path.write_text(json.dumps({"messages": messages}))
    return path


def test_a_tuned_base_model_and_its_export_stop_where_the_turn_ends(base, tmp_path):
    run, again, out = (tmp_path / name for name in ("run", "again", "export"))
    data = write(tmp_path / "data.jsonl", USER, ANSWER | {"reasoning_content": "Hm."})
    done = cli("train", base, "--data", data, "--out", run, "--steps", 40, "--lr", 0.01, "--batch-size", 1)
    assert "leaves out the reasoning of 1 replies" in done.err
    (text := tmp_path / "text.txt").write_text("Other data.")
    assert cli("train", run, "--data", text, "--out", again, "--steps", 1, "--lr", 1e-9).status == 0
    assert cli("export", again, "--out", out).status == 0
    assert cli("generate", run, "--prompt", "Lamp?").out == "Green.\n"
    tokenizer = load_tokenizer(out)
    ids = torch.tensor([tokenizer.encode("<|im_start|>user\nLamp?<|im_end|>\n<|im_start|>assistant\n")])
    for model in (load_stock(out), pagemoe.build_paged(run)):
        assert tokenizer.decode(model.generate(ids, max_new_tokens=20)[0, ids.shape[1] :]) == "Green.<|im_end|>"


def test_resuming_a_run_whose_tokens_were_corrected_names_the_correction_and_a_command(base, tmp_path, monkeypatch):
    data = write(tmp_path / "data.jsonl", {"role": "developer", "content": "Be brief."}, USER, ANSWER)
    words, save = ("train", base, "--data", data, "--out", tmp_path / "run"), Trainer.save

    def save_without_rules(trainer, *arguments):
        trainer.notes.pop("chat_rules", None)
        return save(trainer, *arguments)

    with monkeypatch.context() as older:
        older.setitem(_ROLES, "developer", "developer")
        older.setattr(Trainer, "save", save_without_rules)
        assert cli(*words, "--steps", 2, "--trainable", "lora", "--lora-rank", 2).status == 0
    refusal = cli(*words, "--resume", "--steps", 5).refusal
    assert "developer, function and ipython messages" in refusal
    _, *command = shlex.split(refusal[refusal.index("pagemoe train ") :])
    assert command[1] == str(tmp_path / "run") and "--lora-rank" in command
    assert cli(*command, "--json").json["step"] == 3
