"""`pagemoe generate`."""

import io
import json
import shutil
import sys

import pytest
import torch
from chat_support import source_of
from serving_support import script_replies
from training_support import cli

from pagemoe.checkpoint.byte_tokenizer import byte_tokenizer
from support import load_stock


def stock_greedy(folder, prompt):
    ids = torch.tensor([prompt])
    return load_stock(folder).generate(ids, do_sample=False, max_new_tokens=12)[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("source", "options", "prompt"),
    [
        ("tiny", (), [*b"Hi"]),
        ("talker", ("--raw",), [*b"Hi"]),
        ("talker", (), [*b"<user>Hi", 256, *b"<assistant>"]),
        ("talker", ("--system", "S"), [*b"<system>S", 256, *b"<user>Hi", 256, *b"<assistant>"]),
    ],
)
def test_generate_streams_what_stock_greedy_decoding_gives(request, source, options, prompt):
    folder = request.getfixturevalue(source)
    done = cli("generate", folder, "--prompt", "Hi", "--max-new-tokens", 12, "--resident", 3, "--json", *options)
    assert done.json["token_ids"] == stock_greedy(folder, prompt)
    assert done.json["text"] == byte_tokenizer().decode(done.json["token_ids"], skip_special_tokens=True)
    assert done.out.startswith(done.json["text"] + "\n")
    assert (done.json["prompt_tokens"], done.json["slots"]) == (len(prompt), 3)
    assert all(done.json[key] > 0 for key in ("prefill_tok_s", "decode_tok_s", "bytes_read", "peak_rss_mib"))
    assert 0 <= done.json["hit_rate"] < 1


def test_sampling_follows_the_seed_and_its_limits(tiny):
    def sample(*options):
        return cli("generate", tiny, "--prompt", "Hi", "--max-new-tokens", 12, "--json", *options).json["token_ids"]

    first, again, other = (sample("--temperature", 1, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other
    assert sample("--top-k", 1) == sample("--top-p", 1e-6) == sample("--temperature", 0) == stock_greedy(tiny, [*b"Hi"])


def test_a_generation_config_with_beams_still_streams_one_reply(tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "model")
    (source / "generation_config.json").write_text(json.dumps({"num_beams": 2, "num_return_sequences": 2}))
    done = cli("generate", source, "--prompt", "Hi", "--max-new-tokens", 12, "--json")
    assert done.json["token_ids"] == stock_greedy(tiny, [*b"Hi"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_comes_from_a_file_or_stdin(tiny, tmp_path, monkeypatch, encoding):
    (path := tmp_path / "prompt.txt").write_bytes("é\r\nb\r\n".encode(encoding))
    for words in (("--prompt-file", path), ("--prompt-file", "-"), ()):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
        done = cli("generate", tiny, *words, "--max-new-tokens", 12, "--json")
        assert done.json["token_ids"] == stock_greedy(tiny, [*"é\nb".encode()])
    assert "Missing option '--prompt'" in cli("generate", tiny).refusal


def test_reasoning_is_shown_apart_from_the_answer(talker, tmp_path, monkeypatch):
    source = shutil.copytree(talker, tmp_path / "model")
    (source / "chat_template.jinja").write_text(source_of("gptoss"))
    thought = "<|channel|>analysis<|message|>User greets.<|end|>"
    script_replies(monkeypatch, thought + "<|start|>assistant<|channel|>final<|message|>Hello!")
    done = cli("generate", source, "--prompt", "Hi", "--json")
    assert done.out.startswith("Hello!\n") and "User greets." in done.err
    assert (done.json["text"], done.json["reasoning"]) == ("Hello!", "User greets.")
