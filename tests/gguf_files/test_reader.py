"""Whatever a file holds, the reader gives a result or one line, quickly and in little memory."""

import os
import random
import re
import struct
import time
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf_support import TYPES, random_blocks, write, write_gguf
from training_support import cli

import pagemoe
from pagemoe.checkpoint.gguf import header
from pagemoe.checkpoint.gguf.checkpoint import GgufCheckpoint
from pagemoe.checkpoint.gguf.container import open_parts, tensors_of
from pagemoe.checkpoint.stored import check_stored
from pagemoe.pager.errors import PagemoeError

FUZZ_SECONDS = float(os.environ.get("PAGEMOE_FUZZ_SECONDS", 1))


class InMemory:
    """A file that may claim to go on, as zeros."""

    path = Path("model.gguf")

    def __init__(self, data, size=None):
        self.data, self.size = data, size or len(data)

    def read(self, offset, size):
        return self.data[offset : offset + size].ljust(size, b"\0")


def text(value):
    return struct.pack("<Q", len(value)) + value


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def entry(name=b"w", shape=(32,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


@pytest.mark.parametrize("seed", range(20))
def test_what_the_gguf_package_writes_is_read_back(tmp_path, seed):
    draw = random.Random(seed)

    def word():
        return "".join(draw.choices("ab é\n\U0001f600\0", k=draw.randrange(9)))

    makers = (word, lambda: draw.randrange(1 << 31), lambda: draw.randrange(99) / 8, lambda: draw.random() < 0.5)
    metadata = {f"one.{n}": make() or make() or 1 for n, make in enumerate(draw.choices(makers, k=6))}
    metadata |= {f"many.{n}": [make() for _ in range(1 + draw.randrange(40))] for n, make in enumerate(makers)}
    tensors = {}
    for n, kind in enumerate(draw.choices([*TYPES, "F32"], k=5)):
        shape = (*(draw.randrange(1, 4) for _ in range(draw.randrange(1, 4))), 256)
        tensors[f"t{n}"] = np.full(shape, n, np.float32) if kind == "F32" else random_blocks(kind, shape, n), kind
    parts = open_parts(write(tmp_path / "model.gguf", "any", metadata, tensors, split_max_tensors=draw.randrange(4)))
    for key, value in metadata.items():
        found = parts[0].header.metadata[key]
        assert (found.decode() if isinstance(found, header.Strings) else np.array(found, object).tolist()) == value
    for name, tensor in (found := tensors_of(parts)).items():
        expected = gguf.dequantize(tensors[name][0], gguf.GGMLQuantizationType[tensors[name][1]])
        np.testing.assert_array_equal(tensor.decode(tensor.stored[...]), expected, strict=True)
    assert list(found) == list(tensors)


HEADERS = {
    "does not start with GGUF": b"GGML" + bytes(20),
    "version 1": start(version=1),
    "big-endian": start(version=3 << 24),
    "tensors, and the limit is 65536": start(tensors=1 << 60),
    "metadata keys, and the limit": start(keys=65537),
    "bytes in a name": start(keys=1) + struct.pack("<Q", 1 << 20),
    "is not text": start(keys=1) + text(b"a\nb"),
    "limit of 64 MiB": start(keys=1) + text(b"k") + struct.pack("<IQ", 8, 1 << 33),
    "values in k": start(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 8, 1 << 23),
    "array of arrays": start(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 9, 1),
    "unknown type 13": start(keys=1) + text(b"k") + struct.pack("<I", 13),
    "names k twice": start(keys=2) + (text(b"k") + struct.pack("<IB", 0, 1)) * 2,
    "power of two": start(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0),
    "dimensions in w": start(1) + entry(shape=(1,) * 5),
    "w is empty": start(1) + entry(shape=(1 << 62, 0)),
    "ggml type 99": start(1) + entry(kind=99),
    "whole Q4_K blocks": start(1) + entry(kind=12),
    "v overlaps": start(2) + entry() + entry(b"v", offset=64),
    "bytes are missing": start(1) + entry(shape=(1 << 40, 1 << 40)),
}


@pytest.mark.parametrize("message", HEADERS)
def test_a_header_past_a_limit_is_refused_before_anything_is_allocated(message):
    tracemalloc.start()
    try:
        with pytest.raises(PagemoeError, match=f"model.gguf as GGUF: .*{message}"):
            header.read_header(InMemory(HEADERS[message], size=1 << 40))
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_every_truncation_is_refused(ggufs):
    whole = ggufs()[0].read_bytes()
    data_start = header.read_header(InMemory(whole)).data_start
    for length in (*range(4, data_start, 61), len(whole) - 64):
        with pytest.raises(PagemoeError, match="truncated"):
            header.read_header(InMemory(whole[:length]))


def mutated(original, draw):
    """Mostly just after a name, where types, lengths and sizes are."""
    data, ends = bytearray(original), [name.end() for name in re.finditer(rb"[a-z_]{4}(?=[\0-\x0c]\0{3})", original)]
    for _ in range(draw.choice((1, 1, 2, 6))):
        at = draw.choice(ends) + draw.choice((0, 4, 4, 4, 8, 12)) if draw.random() < 0.8 else draw.randrange(len(data))
        number = draw.choice((0, 1, 2, 3, 7, 64, 1 << 16, 1 << 24, (1 << 31) - 1, (1 << 32) - 1, draw.getrandbits(32)))
        data[at : at + 4] = struct.pack("<I", number)
    return data[: len(original)]


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v3", "gemma4_text"])
def test_damaged_headers_give_a_result_or_one_line(ggufs, tmp_path, family):
    """PAGEMOE_FUZZ_SECONDS makes it longer."""
    (path := tmp_path / "model.gguf").write_bytes(whole := ggufs(family)[0].read_bytes())
    original, deadline = whole[: header.read_header(InMemory(whole)).data_start], time.process_time() + FUZZ_SECONDS
    seed = refused = 0
    while seed < 8 or time.process_time() < deadline:
        with path.open("r+b") as file:
            file.write(mutated(original, random.Random(seed := seed + 1)))
        try:
            checkpoint = GgufCheckpoint(path)
            check_stored(checkpoint)
            checkpoint.small_files()
        except PagemoeError as error:
            assert len(str(error).splitlines()) == 1, seed
            refused += 1
    assert refused


def put(key, value):
    return lambda metadata, _: metadata.update({key: value})


def copy_tensor(source, target):
    return lambda _, tensors: tensors.update({target: tensors[source]})


FAULTS = {
    "architecture 'gptoss'; pagemoe reads deepseek2, ": put("general.architecture", "gptoss"),
    "not a model: its general.type is 'adapter'": put("general.type", "adapter"),
    "it is a dense model": put("qwen3moe.expert_count", 0),
    "qwen3moe.block_count in .* from 1 to 512": put("qwen3moe.block_count", 1 << 30),
    "qwen3moe.expert_used_count in .* from 1 to 4": put("qwen3moe.expert_used_count", 5),
    "rope.scaling.type in .* 'longrope'": put("qwen3moe.rope.scaling.type", "longrope"),
    "head_count in .* is missing": lambda metadata, _: metadata.pop("qwen3moe.attention.head_count"),
    "missing the tensor blk.1.ffn_up_exps.weight": lambda _, tensors: tensors.pop("blk.1.ffn_up_exps.weight"),
    "unknown tensor blk.0.ffn_up_exps.scale": copy_tensor("output_norm.weight", "blk.0.ffn_up_exps.scale"),
    "unknown tensor blk.2.attn_norm.weight": copy_tensor("output_norm.weight", "blk.2.attn_norm.weight"),
    r"attn_k.weight in .* \[128, 256\], but .* \[64, 256\]": copy_tensor("blk.0.attn_q.weight", "blk.0.attn_k.weight"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_model_that_cannot_be_run_as_it_was_meant_is_refused_by_name(tmp_path, message):
    path, _ = write_gguf(tmp_path / "model.gguf", types=None, edit=FAULTS[message])
    with pytest.raises(PagemoeError, match=message):
        pagemoe.build_paged(path, "cpu")


def test_parts_must_all_be_there_and_of_one_model(tmp_path):
    first, _ = write_gguf(tmp_path / "model.gguf", types=None, split_max_tensors=10)
    assert f"such as {first}" in cli("build", tmp_path).refusal
    second, third = (tmp_path / f"model-0000{n}-of-00003.gguf" for n in (2, 3))
    third.write_bytes(second.read_bytes())
    assert "is not part 3 of 3" in cli("build", first).refusal
    third.unlink()
    assert f"cannot open {third}" in cli("build", first).refusal
    assert "must be named NAME-00001-of-00003.gguf" in cli("build", first.rename(tmp_path / "blob")).refusal
