"""The same rows give the same tokens, however they are stored."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import sys
from pathlib import Path

import datasets
import pyarrow
import pytest
from fsspec.compression import compr
from huggingface_hub import constants
from published_support import local_hub
from pyarrow import feather

from pagemoe.data.columns import Columns
from pagemoe.pager.errors import PagemoeError

# Cells that a reader which guesses types would change.
ROWS = [
    {"prompt": "Depth at buoy 1?", "completion": "007"},
    {"prompt": 'Depth at "buoy 2"; please,\nnow?', "completion": "None"},
    {"prompt": "2024-01-02", "completion": " 1,50 naïve 日本語"},
    {"prompt": "1e3", "completion": "TRUE"},
]
OTHER = [{"prompt": "Held", "completion": "out"}]
CARD = "---\npretty_name: Buoys\n---\n# About this data\n"


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def table(rows=ROWS, delimiter=",", **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, **{"lineterminator": "\n"} | options)
    writer.writerows([rows[0].keys(), *(row.values() for row in rows)])
    return text.getvalue()


def zstd(content):
    with compr["zstd"](buffer := io.BytesIO(), mode="wb") as file:
        file.write(content)
    return buffer.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def parquet(rows):
    datasets.Dataset.from_list(rows).to_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture(autouse=True)
def private_datasets(monkeypatch, tmp_path):
    """No download counter and no viewer: the only server is the tests' own."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets-cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)


FILES = {
    "plain.csv": table,
    "tabs.tsv": lambda: table(delimiter="\t"),
    "semicolons.CSV": lambda: table(delimiter=";"),
    "quoted.csv": lambda: table(quoting=csv.QUOTE_ALL),
    "excel.csv": lambda: "\ufeffsep=;\r\n" + table(delimiter=";").replace("\n", "\r\n") + ";\r\n;\r\n",
    "unicode-text.tsv": lambda: table(delimiter="\t").encode("utf-16"),
    "titled.csv": lambda: (
        "Prompt and completion, 2026,\n,\n" + table().replace("prompt,completion", " Prompt ,COMPLETION,")
    ),
    "indexed.csv": lambda: table([{"": index} | row | {"Notes": ""} for index, row in enumerate(ROWS)]),
    "joined.csv": lambda: table(ROWS[:2]) + "\n\ufeff" + table(ROWS[2:]),
    "rows.csv.gz": lambda: gzip.compress(table().encode()),
    "rows.jsonl.gz": lambda: gzip.compress(jsonl(ROWS[:1])) + gzip.compress(jsonl(ROWS[1:])),
    "rows.jsonl.bz2": lambda: bz2.compress(jsonl(ROWS)),
    "rows.json.xz": lambda: lzma.compress(json.dumps(ROWS).encode()),
    "rows.jsonl.zst": lambda: zstd(jsonl(ROWS[:1])) + zstd(jsonl(ROWS[1:])),
    "rows.parquet": lambda: parquet(ROWS),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_as_the_same_rows_in_jsonl(load, show, name):
    assert show(load(FILES[name](), name=name)) == show(load(ROWS))


def test_arrow_files_and_saved_data_sets_read_as_the_same_rows(load, tmp_path):
    rows, other = datasets.Dataset.from_list(ROWS), datasets.Dataset.from_list(OTHER)
    feather.write_feather(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows.arrow")
    rows.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.load_from_disk(tmp_path / "one").map(lambda row: {"prompt": "cached beside the data"})
    datasets.DatasetDict(test=other, train=rows).save_to_disk(tmp_path / "both")
    for name in ("rows.arrow", "one", "both", "both:train"):
        assert load(tmp_path / name).fingerprint == load(ROWS).fingerprint, name
    assert load(tmp_path / "both:test").fingerprint == load(OTHER).fingerprint
    assert load(tmp_path / "both:train[1:3]").fingerprint == load(ROWS[1:3]).fingerprint
    with pytest.raises(PagemoeError, match="no split 'dev'; write one of test, train"):
        load(tmp_path / "both:dev")
    with pytest.raises(PagemoeError, match=r"as in train\[:1000\]"):
        load(tmp_path / "both:train[:10%]")


@pytest.mark.parametrize("mixed", [{}, {"on_mixed_types": "use_json"}])
def test_chats_with_tool_calls_survive_a_table(load, show, tmp_path, mixed):
    def chat(name, arguments):
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        return {"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}]}

    chats = [chat("depth", {"buoy": 1}), chat("lamp", {"colour": "red"})]
    datasets.Dataset.from_list(chats, **mixed).to_parquet(tmp_path / "chats.parquet")
    cells = table([{"messages": json.dumps(each["messages"])} for each in chats])
    assert show(load(tmp_path / "chats.parquet")) == show(load(cells, name="chats.csv")) == show(load(chats))


def test_random_cells_come_back_as_written(load):
    rng = random.Random(0)
    for delimiter in ",;\t":
        rows = [{name: "x" + "".join(rng.choices('ab ,;\t"\n0\\é', k=9)) for name in ROWS[0]} for _ in range(40)]
        assert load(table(rows, delimiter), name="cells.csv").fingerprint == load(rows).fingerprint


@pytest.mark.parametrize(
    "about", [{"README.md": "# About this data"}, {"README.md": CARD, "data/test-0.parquet": parquet(OTHER)}]
)
def test_of_a_data_sets_folder_only_the_data_is_learnt(load, tmp_path, about):
    files = {"data/train-0.parquet": parquet(ROWS[:1]), "data/train-1.parquet": parquet(ROWS[1:]), "LICENSE": "Free"}
    found = load(write(tmp_path / "set", files | about))
    assert found.fingerprint == load(ROWS).fingerprint
    assert set(found.notes.left_out) == {"LICENSE", *about}


def test_a_folder_of_prose_keeps_its_readme(load, tmp_path):
    folder = write(tmp_path / "notes", {"README.md": "---\ntitle: Lamp\n---\nOne", "more.md": "Two"})
    assert load(folder).fingerprint == load([{"text": "---\ntitle: Lamp\n---\nOne"}, {"text": "Two"}]).fingerprint


def test_a_split_from_the_hub_downloads_only_its_own_files(load, tmp_path, monkeypatch):
    subsets = "".join(
        f"- config_name: {name}\n  data_files:\n  - {{split: train, path: {name}/a.csv}}\n"
        f"  - {{split: test, path: {name}/b.csv}}\n"
        for name in ("north", "south")
    )
    files = {"README.md": f"---\nconfigs:\n{subsets}---\n", "north/a.csv": table(), "north/b.csv": table(OTHER)}
    files |= {"south/a.csv": table(OTHER), "south/b.csv": table(OTHER)}
    monkeypatch.chdir(tmp_path)
    with local_hub(monkeypatch, tmp_path / "hub") as hub:
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", constants.ENDPOINT)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        hub.publish("sea/buoys", write(tmp_path / "remote", files))
        assert load(Path("sea/buoys/north:train")).fingerprint == load(ROWS).fingerprint
        assert [name for name in hub.downloads if name.endswith(".csv")] == ["a.csv"]
        for name, message in {
            "sea/buoys:train": "sea/buoys/SUBSET:SPLIT",
            "sea/buoys/north:dev": "no split 'dev'",
            "sea/nothing:train": "cannot open the data set sea/nothing",
            "sea/buoys": "give a split: sea/buoys:train",
        }.items():
            with pytest.raises(PagemoeError, match=message):
                load(Path(name))


def test_columns_map_other_names_in_any_format(load):
    renamed = [{"Question": row["prompt"], "answer": row["completion"], "messages": "unread"} for row in ROWS]
    for data, name in ((renamed, None), (table(renamed), "a.csv"), (parquet(renamed), "a.parquet")):
        columns = Columns({"prompt": "question", "completion": "Answer"})
        assert load(data, name=name, columns=columns).fingerprint == load(ROWS).fingerprint
        columns.check_all_found()
    load(ROWS, columns=(columns := Columns({"system": "rules"})))
    with pytest.raises(PagemoeError, match="no record has a column 'rules'"):
        columns.check_all_found()
    with pytest.raises(PagemoeError, match=r"FIELD is one of .*not 'question'"):
        Columns({"question": "prompt"})


ASKED = [{"role": "user", "content": "Lamp?"}]
GOOD, BAD = ([*ASKED, {"role": "assistant", "content": reply}] for reply in ("Lit.", "Go away."))


@pytest.mark.parametrize(
    ("record", "message", "columns"),
    [
        ({"messages": GOOD, "label": False}, "KTOTrainer.*--columns label=", {"label": ""}),
        ({"prompt": "Lamp?", "completion": "Lit.", "label": "FALSE"}, "marks its reply as bad", {"label": ""}),
        ({"messages": GOOD, "kto_tag": 0}, "--columns kto_tag=", {"kto_tag": ""}),
        (
            {"prompt": "Lamp?", "chosen": "Lit.", "rejected": "No."},
            "DPOTrainer.*completion=chosen",
            {"completion": "chosen"},
        ),
        ({"chosen": GOOD, "rejected": BAD}, "--columns messages=chosen", {"messages": "chosen"}),
        ({"messages": BAD, "chosen": GOOD, "rejected": BAD}, "preference pair", {"messages": "chosen"}),
        ({"messages": GOOD, "images": ["lamp.png"]}, "only text.*--columns images=", {"images": ""}),
    ],
)
def test_records_that_would_be_learnt_wrongly_are_refused_with_a_way_that_works(load, record, message, columns):
    with pytest.raises(PagemoeError, match=f"data.jsonl:1: .*{message}"):
        load([record])
    assert load([record], columns=Columns(columns)).fingerprint == load([{"messages": GOOD}]).fingerprint


def test_fields_that_change_no_meaning_are_accepted(load):
    for extra in ({"label": True}, {"images": []}, {"chosen": GOOD, "rejected": BAD}):
        assert load([{"messages": GOOD} | extra]).fingerprint == load([{"messages": GOOD}]).fingerprint
    assert load([{"text": "A dull film.", "label": 0}]).fingerprint == load("A dull film.").fingerprint


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\nLamp?,Lit.\n", "found 'question', 'answer'; name yours with.*--columns"),
        ("a.csv", 'prompt,completion\n"One\nline",a\nLamp?,Lit, always.\n', "a.csv:4: the row has 3 cells"),
        ("a.csv", 'prompt,completion\nLamp?,"Lit\n', "a.csv:2: unexpected end"),
        ("a.csv", "prompt,completion\nLamp?,\n", "a.csv:2: a record needs"),
        ("a.csv", "prompt,completion,Prompt\na,b,c\n", "'prompt' appears twice"),
        ("a.csv", "text\nnaïve\n".encode("cp1252"), "a.csv:2: not UTF-8"),
        ("a.parquet", parquet(ROWS)[:-9], "cannot read .*a.parquet"),
        ("a.parquet", parquet([{"text": "A lamp", "image": {"bytes": b"PNG"}}]), "a.parquet:1: the record has 'image'"),
        ("a.jsonl.gz", gzip.compress(jsonl(ROWS))[:-9], "cannot read .*a.jsonl.gz"),
        ("a.jsonl.zst", zstd(jsonl(ROWS))[:-9], "cannot read .*a.jsonl.zst"),
        ("a.jsonl.zst", zstd(b" " * (1 << 25)), "expands more than 1,000 times"),
        ("a.tar.gz", b"x", "unpack it"),
        ("a.xlsx", b"PK", "save its sheet as CSV"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_its_cause(load, name, content, message):
    with pytest.raises(PagemoeError, match=message):
        load(content, name=name)


def test_a_missing_extra_is_named(load, monkeypatch):
    content = parquet(ROWS)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(PagemoeError, match=r"pip install '\.\[data\]'"):
        load(content, name="a.parquet")
    assert load(table(), name="a.csv").tokens
