import json
import os
import random
import time
from pathlib import Path

import pytest

from pagemoe.data import files, json_stream
from pagemoe.pager.errors import PagemoeError

RECORDS = [
    {"text": "naïve 🙂\u2028 text"},
    {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "語"}]},
            {"role": "assistant", "content": "a"},
        ]
    },
    {"prompt": "q", "completion": "a", "tools": '[{"name": "f"}]'},
    {"instruction": "q", "input": "", "output": "a", "history": [["b", "c"]], "system": "s"},
    {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SAMPLES = {
    "latin.txt": "First line, café 🙂\n\nsecond line\n",
    "russian.txt": "Привет, мир \n для людей \n",
    "chinese.txt": "一二三一\n一四五六\n",
    "symbols.txt": "∀x∈ℝ: x² ≥ 0 ⇒ ∑ aᵢ → ∞\n" * 2,  # noqa: RUF001
    "colours.log": "\x1b[32mINFO\x1b[0m step 1 |████▌  | done\n",
    "data.jsonl": JSONL,
    "data.json": json.dumps(RECORDS, indent=1) + "\n",
}


@pytest.mark.parametrize("name", SAMPLES)
def test_encodings_and_line_ends_change_nothing(load, monkeypatch, name):
    text = SAMPLES[name]
    expected = load(text, name=name).fingerprint
    monkeypatch.setattr(files, "READ_CHARS", 23)
    for encoding, bom in [(e, b) for e in ("utf-8", "utf-16-le", "utf-16-be") for b in ("", "\ufeff")]:
        for variant in (text, text.replace("\n", "\r\n"), text.replace("\n", "\r"), text[:-1], f" \n{text}\n \n"):
            assert load((bom + variant).encode(encoding), name=name).fingerprint == expected, (encoding, bom, variant)


@pytest.mark.parametrize("encoding", ["utf-32-le", "utf-32-be"])
def test_utf_32_is_read_by_its_bom(load, encoding):
    assert load(("\ufeff" + JSONL).encode(encoding), name="a.jsonl").fingerprint == load(RECORDS).fingerprint


@pytest.mark.parametrize(
    "text",
    [
        '{"text": "a", "score": NaN, "low": -Infinity}\n{"text": "b", "high": 1e999}',
        '{"text": "a", "id": 123456789012345678901234567890}{"text": "b"}',
        '[{"text": "a"}, {"text": "b"},]',
        '[{"text": "a"}]\n\ufeff[{"text": "b"}]',
        '{"text": "a"}\n\xa0\n[]{"text": "b"}',
    ],
)
def test_json_as_programs_and_people_write_it_is_read(load, text):
    assert load(text, name="a.json").fingerprint == load([{"text": "a"}, {"text": "b"}]).fingerprint


def test_json_containers_are_interchangeable(load):
    expected = load(RECORDS).fingerprint
    assert load(json.dumps(RECORDS), name="a.JSON").fingerprint == expected
    assert load(JSONL.replace("\n", "\n \n\ufeff"), name="a.json").fingerprint == expected
    assert load(JSONL, name="misnamed.txt").fingerprint == expected
    assert load(json.dumps(RECORDS[0], indent=2), name="a.json").fingerprint == load(RECORDS[:1]).fingerprint


def test_blank_lines_inside_text_are_kept(load, stream, tokenizer, monkeypatch):
    monkeypatch.setattr(files, "READ_CHARS", 4)
    text = "     a" + "\n" * 11 + "b"
    assert tokenizer.decode(stream(load("\n" * 9 + text + "\n" * 9))) == text + "</s>"


def test_folders_are_sorted_and_skip_hidden_files(load, stream, tokenizer, tmp_path):
    for name in ("b.txt", "a/z.md", "a/y", ".hidden", ".git/config", "c.txt"):
        path = tmp_path / "corpus" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    if os.name == "posix":
        (tmp_path / "corpus/a/loop").symlink_to(tmp_path / "corpus")
    assert tokenizer.decode(stream(load(tmp_path / "corpus"))) == "a/y</s>a/z.md</s>b.txt</s>c.txt</s>"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a"', "not valid JSON"),
        (b'{"text": "a', "not valid JSON"),
        (b'"text"', "must be a JSON object"),
        (b'{"title": "a"}', "found 'title'"),
        (b'{"text": 5}', "must be a string"),
        (b'{"text": "a", "text": "b"}', "appears twice"),
        (b'{"text": "\\ud83d"}', "lone surrogate"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\x00"}', "NUL"),
        (b'{"messages": []}', "list of messages"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no assistant message"),
        (b'{"messages": [{"role": "asistant", "content": "a"}]}', "role 'asistant'"),
        (b'{"messages": [{"role": "assistant"}]}', "no 'content'"),
        (b'{"messages": [{"role": "assistant", "content": [{"type": "image"}]}]}', "text parts"),
        (b'{"messages": [' + b",".join([b'{"role": "assistant", "content": ""}'] * 2001) + b"]}", "2,000 messages"),
        (b'{"text": "a", "n": ' + b"1" * 5000 + b"}", "too many digits"),
        (b'{"text": "a", "n": ' + b"[" * 64 + b"]" * 64 + b"}", "nested"),
        (b'{"n": ' + b"[" * 100_000, "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_reported_with_its_line(load, line, message):
    with pytest.raises(PagemoeError, match=rf"bad\.jsonl:3: .*{message}"):
        load(b'{"text": "a"}\r\n\r\n' + line + b'\r\n{"text": "b"}\r\n', name="bad.jsonl")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"", "no data"),
        ("a.txt", b"\xef\xbb\xbf \r\n", "no data"),
        ("a.json", b"[]", "no data"),
        ("a.json", b'[{"text": "a"},\n', ":2: the file ends"),
        ("a.json", b'[{"text": "a"}\n{"text": "a"}]', ":2: .*comma"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        ("a.bin", bytes(100), "binary"),
        ("a.txt", b"some text\n\0and more!", ":2: found a NUL"),
        ("a.txt", b"\xff\xfea\0\n\0\x3d\xd8a\0", ":2: not UTF-8"),
        ("a.txt", b"cut short \xf0\x9f", ":1: not UTF-8"),
    ],
)
def test_unusable_files_are_refused(load, name, data, message):
    with pytest.raises(PagemoeError, match=message):
        load(data, name=name)


def test_a_missing_path_is_refused(load, tmp_path):
    with pytest.raises(PagemoeError, match="absent does not exist"):
        load(tmp_path / "absent")


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_a_pipe_is_refused_without_waiting(load, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(PagemoeError, match="is a pipe"):
        load(tmp_path / "pipe")


def test_an_endless_record_is_refused_at_the_limit():
    def pieces():
        yield '{"text": "'
        yield from ["x" * 1_000_000] * 33
        pytest.fail("read past the limit")

    with pytest.raises(PagemoeError, match="longer than 32,000,000"):
        list(json_stream.read_records(Path("a"), pieces()))


def random_value(rng, depth=0):
    if depth > 2 or rng.random() < 0.5:
        return rng.choice([None, True, -1.5e-7, 12345, float("-inf"), "", 'a"\\\n]},', "🙂語" * 9, "assistant"])
    if rng.random() < 0.5:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    keys = ["role", "content", "text", "type", "function", "name", "arguments", "tool_calls"]
    return {key: random_value(rng, depth + 1) for key in rng.sample(keys, rng.randrange(4))}


def test_streamed_json_equals_the_standard_parser():
    rng = random.Random(0)
    for _ in range(300):
        records = [{"value": random_value(rng)} for _ in range(rng.randrange(5))]
        parts = [json.dumps(r, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5) for r in records]
        text = "[" + ",\n".join(parts) + "]" if rng.random() < 0.5 else "\n".join(parts)
        lines = [1 + sum(part.count("\n") + 1 for part in parts[:index]) for index in range(len(parts))]
        step = rng.randrange(1, 30)
        pieces = (text[start : start + step] for start in range(0, len(text), step))
        assert list(json_stream.read_records(Path("a"), pieces)) == list(zip(lines, records, strict=True))


def damage_bytes(rng, text):
    data = bytearray(text.encode(rng.choice(["utf-8", "utf-8", "utf-16", "utf-16-be", "utf-32"])))
    for _ in range(rng.randrange(1, 4)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.randrange(8)] = rng.choice([b"", b"[", b'"', b"\\ud800", b"\r", b"\0", rng.randbytes(2)])
    return bytes(data)


def damage_value(rng, value):
    if rng.random() < 0.1:
        return random_value(rng)
    if isinstance(value, dict):
        extra = (
            {rng.choice(["tool_calls", "tools", "weight", "system"]): random_value(rng)} if rng.random() < 0.2 else {}
        )
        return {key: damage_value(rng, item) for key, item in value.items()} | extra
    return [damage_value(rng, item) for item in value] if isinstance(value, list) else value


def test_damaged_input_gives_data_or_a_one_line_error(load):
    deadline, outcomes, seed = time.monotonic() + 3, set(), 0
    while seed < 50 or time.monotonic() < deadline:
        rng = random.Random(seed := seed + 1)
        name = rng.choice(list(SAMPLES)) if seed % 2 else "data.jsonl"
        data = damage_bytes(rng, SAMPLES[name]) if seed % 2 else [damage_value(rng, rng.choice(RECORDS))]
        try:
            with load(data, name=name, seq_len=64) as dataset:
                labels = sum((batch["shift_labels"] != -100).sum() for batch in dataset.in_order(4))
                assert labels == dataset.tokens > 0, seed
            outcomes.add("loaded")
        except PagemoeError as error:
            assert len(str(error).splitlines()) == 1, seed
            outcomes.add("refused")
    assert outcomes == {"loaded", "refused"}
