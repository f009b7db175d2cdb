"""Packed stores: their bytes, their answers, and what becomes of damage."""

import errno
import json
import os
import shutil
import struct
from pathlib import Path

import pytest
import torch
from quant_support import (
    EXPERTS,
    LAYERS,
    dequantised_stock,
    edit_json,
    edited,
    packed,
    prefill_and_decode,
    save_wide,
    store_tensors,
)
from safetensors.torch import load_file, save_file
from training_support import before_each_call, build, cli, flip_byte, logits_of, train

import pagemoe
from pagemoe.models.packing import pack
from pagemoe.pager.errors import PagemoeError
from support import FAMILIES, assert_same_bits, assert_within, folder_bytes, load_stock, save_stock

FIXTURE = Path(__file__).parents[1] / "fixtures/store-v1"
RECORD, LAYER_1 = "pagemoe-store.json", "experts-00001.safetensors"
GEMMA = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16, "head_dim": 8}
GEMMA |= {"global_head_dim": 8, "hidden_size_per_layer_input": 0, "tie_word_embeddings": True}


def spans(path):
    """Where each tensor lies in a file."""
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    entries = json.loads(data[8:start])
    return {k: [start + offset for offset in v["data_offsets"]] for k, v in entries.items() if k != "__metadata__"}


def test_a_plain_store_holds_the_sources_very_weights(models):
    assert_same_bits(
        *(m.state_dict() for m in (dequantised_stock(models("packed"), models("dense")), load_stock(models("dense"))))
    )
    assert (models("packed") / "tokenizer.json").read_bytes() == (models("dense") / "tokenizer.json").read_bytes()


@pytest.mark.parametrize(("name", "error"), [("packed", 0), ("int8", 0.01), ("int4", 0.09), ("int8-trunk", 0.09)])
def test_a_store_computes_with_its_weights_which_are_near_the_sources(models, name, error):
    reference = dequantised_stock(models(name), models("dense"))
    model = pagemoe.build_paged(models(name), "cpu", resident=3)
    assert_within(prefill_and_decode(model), prefill_and_decode(reference), 1e-5)
    for found, original in zip(reference.parameters(), load_stock(models("dense")).parameters(), strict=True):
        assert (found - original).norm() <= error * original.norm()


@pytest.mark.families
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_packs_with_odd_widths_and_an_int8_trunk(tmp_path, family):
    source = save_stock(tmp_path / "source", family)
    model = pagemoe.build_paged(source, "cpu", resident=2)
    for name, quant in (("plain", None), ("int8", "int8")):
        pack(model, tmp_path / name, quant=quant, int8_trunk=bool(quant))
        reference = dequantised_stock(tmp_path / name, source) if quant else load_stock(source)
        assert_within(logits_of(pagemoe.build_paged(tmp_path / name, "cpu", resident=2)), logits_of(reference), 1e-5)


@pytest.mark.families
@pytest.mark.parametrize(
    ("family", "changes", "projections"),
    [
        ("qwen3_next", {}, {"in_proj_qkvz", "out_proj"}),
        ("nemotron_h", {}, {"in_proj", "out_proj"}),
        (
            "deepseek_v3",
            {"kv_lora_rank": 32, "q_lora_rank": 32},
            {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"},
        ),
        ("gemma4_text", GEMMA, {"embed_tokens", "lm_head"}),
    ],
)
def test_an_int8_trunk_covers_every_kind_of_mixer_and_a_scaled_embedding(tmp_path, family, changes, projections):
    source = save_stock(tmp_path / "source", family, **changes)
    store = packed(source, tmp_path / "store", "--int8-trunk")
    converted = {name.rpartition(".")[2] for name in json.loads((store / RECORD).read_text())["int8_modules"]}
    assert converted >= projections and not converted & {"in_proj_ba", "gate"}
    expected = logits_of(dequantised_stock(store, source))
    assert_within(logits_of(pagemoe.build_paged(store, "cpu", resident=2)), expected, 1e-5)


def test_int4_takes_transposed_experts_with_biases(models, tmp_path):
    store = packed(models("gpt_oss"), tmp_path / "store", "--quant", "int4")
    expected = prefill_and_decode(dequantised_stock(store, models("gpt_oss")))
    assert_within(prefill_and_decode(pagemoe.build_paged(store, "cpu", resident=3)), expected, 2e-5)


@pytest.mark.parametrize(("name", "bits"), [("packed", 32), ("int8", 8), ("int4", 5)])
def test_each_expert_is_one_aligned_read(models, monkeypatch, name, bits):
    monkeypatch.setenv("PAGEMOE_ASYNC_IO", "0")  # the same reads, where they can be seen
    model, places = pagemoe.build_paged(models(name), "cpu", resident=2), spans(models(name) / LAYER_1)
    layer, expected = model.pager.layers[1], []
    for expert in range(EXPERTS):
        own = [span for key, span in places.items() if f".experts.{expert}." in key]
        start, stop = min(own)[0], max(own)[1]
        assert start % 4096 == stop % 4096 == 0 and sum(b - a for a, b in own) == stop - start
        assert stop - start == pytest.approx(3 * 256 * 384 * bits / 8, rel=0.03)
        expected.append((start, [stop - start]))
    reads = []
    with (
        before_each_call(["preadv"], lambda _, __, call: reads.append((call[2], [len(part) for part in call[1]]))),
        model.pager.cache.in_use(),
        layer.every_page() as pages,
    ):
        assert len(list(pages)) == EXPERTS
    assert sorted(reads) == expected


def test_packing_streams_through_any_number_of_slots_to_the_same_bytes(models, tmp_path):
    model, progress = pagemoe.build_paged(models("dense"), "cpu", resident=1), []
    out = models("dense").with_name("one-slot")  # beside the other, so that their paths to the source agree
    pack(model, out, quant="int4", int8_trunk=False, progress=lambda *state: progress.append(state))
    assert folder_bytes(out) == folder_bytes(models("int4"))
    assert model.pager.stats().misses == len(progress) == LAYERS * EXPERTS
    assert progress[-1][0] == progress[-1][1] > progress[-2][0]


@pytest.mark.parametrize("method", ["all", "lora"])
def test_packing_a_run_keeps_its_training(tiny, tmp_path, method):
    trainer = train(build(tiny, method, resident=3), 2, lr=0.03)
    trainer.save(tmp_path / "run")
    store = packed(tmp_path / "run", tmp_path / "store")
    assert_within(logits_of(pagemoe.build_paged(store, "cpu")), logits_of(trainer.model), 1e-5)
    assert json.loads((store / RECORD).read_text())["source"] is None


def test_a_plain_store_trains_and_exports_like_its_source(tiny, tmp_path):
    store = packed(tiny, tmp_path / "store")
    trained = [train(build(source, resident=3), 2).model for source in (store, tiny)]
    assert_same_bits(*(model.state_dict() for model in trained))
    trained[0].save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out" / RECORD).exists()
    assert_same_bits(load_stock(tmp_path / "out").state_dict(), trained[1].state_dict())


@pytest.mark.parametrize("existing", [False, True], ids=["new", "empty"])
def test_a_failed_disk_call_leaves_nothing_or_the_whole_store(tmp_path, existing):
    source = save_stock(tmp_path / "source", num_hidden_layers=1, num_experts=2)
    model, parent = pagemoe.build_paged(source, "cpu"), tmp_path / "parent"

    def attempt(moment):
        def fail(number, name, arguments):
            if number == moment:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if (parent / "store/config.json").exists():  # what a crash here would leave must be whole
                seen.add(frozenset(path.name for path in (parent / "store").glob("[!.]*")))

        shutil.rmtree(parent, ignore_errors=True)
        (parent / "store" if existing else parent).mkdir(parents=True)
        with before_each_call(("pwrite", "fsync", "rename"), fail) as calls:
            pack(model, parent / "store", quant="int8", int8_trunk=False)
        return calls

    seen = set()
    calls, whole = attempt(None), folder_bytes(parent)
    assert seen == {frozenset(path.name for path in whole)}
    for moment in range(len(calls)):
        with pytest.raises(OSError, match="No space"):
            attempt(moment)
        assert folder_bytes(parent) == (whole if moment == len(calls) - 1 else {})


def test_what_cannot_be_packed_is_refused_and_leaves_nothing(tiny, models, tmp_path, monkeypatch):
    def refusal(source, *flags):
        return cli("build", source, "--out", tmp_path / "out", *flags).refusal

    key = "model.layers.1.mlp.experts.3.down_proj.weight"
    broken = edited(models("dense"), tmp_path / "broken", lambda tensors: tensors[key][5, 7].fill_(torch.inf))
    for quant in ("int8", "int4"):
        assert "model.layers.1.mlp.experts.3.down_proj holds a value that is not" in refusal(broken, "--quant", quant)
    assert "down_proj has 19; use int8" in refusal(tiny, "--quant", "int4")
    assert "needs --out" in cli("build", tiny, "--quant", "int8").refusal
    assert "already exists" in cli("build", tiny, "--out", tiny).refusal
    monkeypatch.setattr("pagemoe.checkpoint.writing.free_disk", lambda folder: 1000)
    assert "of disk" in refusal(tiny)
    assert list(tmp_path.iterdir()) == [broken]


@pytest.mark.parametrize(
    ("file", "key"),
    [
        (LAYER_1, "model.layers.1.mlp.experts.2.down_proj"),
        (LAYER_1, "model.layers.1.mlp.experts.0.gate_up_proj_scales"),
        ("trunk.safetensors", "model.layers.0.self_attn.k_proj.weight"),
    ],
)
def test_verify_names_a_flipped_byte(models, tmp_path, file, key):
    store = shutil.copytree(models("int8-trunk"), tmp_path / "store")
    assert cli("verify", store, "--json").json["tensors"] == len(store_tensors(store))
    flip_byte(store / file, spans(store / file)[key][0] + 9)
    assert f"{file} is damaged: {key!r}" in cli("verify", store).refusal


@pytest.mark.parametrize(
    ("file", "key", "change"),
    [
        (LAYER_1, "model.layers.1.mlp.experts.2.down_proj_scales", None),
        (LAYER_1, "model.layers.1.mlp.experts.2.down_proj", lambda data: data[1:]),
        (LAYER_1, "model.layers.1.mlp.experts.2.down_proj", lambda data: data.to(torch.int8)),
        (LAYER_1, "model.layers.1.mlp.experts.4.down_proj", lambda _: torch.ones(1)),
        ("trunk.safetensors", "model.norm.weight", None),
        ("trunk.safetensors", "lm_head.weight", None),
        ("trunk.safetensors", "lm_head.weight_scales", None),
    ],
)
def test_a_missing_misshapen_or_unknown_tensor_is_named(models, tmp_path, file, key, change):
    store = shutil.copytree(models("int8-trunk"), tmp_path / "store")
    tensors = load_file(models("int8-trunk") / file)
    old = tensors.pop(key, None)
    save_file(tensors | ({key: change(old)} if change else {}), store / file)
    with pytest.raises(PagemoeError, match=key):
        pagemoe.build_paged(store, "cpu")


def test_a_store_that_another_tool_has_rewritten_still_loads(models, tmp_path):
    store = shutil.copytree(models("int4"), tmp_path / "store")
    save_file(load_file(models("int4") / LAYER_1), store / LAYER_1)
    assert spans(store / LAYER_1) != spans(models("int4") / LAYER_1)
    assert_same_bits(*(prefill_and_decode(pagemoe.build_paged(folder, "cpu")) for folder in (store, models("int4"))))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pagemoe_store": 2, "files": None}, "format version 2, which needs a newer pagemoe"),
        ({"pagemoe_store": None}, "is damaged"),
        ({"files": ["../model.safetensors"]}, "is damaged"),
        ({"files": ["trunk.safetensors", "gone.safetensors"]}, "gone.safetensors is missing"),
        ({"files": ["trunk.safetensors"]}, "missing the tensor"),
        ({"formats": {"model.layers.0.mlp.experts": {"name": "int3", "block": [1, 32]}}}, "int3"),
        ({"formats": {"model.layers.0.mlp.experts": {"name": "int4", "block": [2, 32]}}}, "no such block"),
        ({"formats": {}}, "is needed"),
        ({"int8_modules": ["nowhere"]}, "nowhere"),
        ({"source": {"path": 1}}, "is damaged"),
    ],
)
def test_a_newer_or_damaged_record_is_refused(tmp_path, changes, message):
    store = shutil.copytree(FIXTURE / "int4", tmp_path / "store")
    edit_json(store / RECORD, **changes)
    assert message in cli("build", store).refusal


@pytest.mark.parametrize("name", ["plain", "int8", "int4"])
def test_a_version_1_store_opens_with_known_logits(name):
    assert json.loads((FIXTURE / name / RECORD).read_text())["pagemoe_store"] == 1
    assert cli("verify", FIXTURE / name, "--json").json["ok"]
    model = pagemoe.build_paged(FIXTURE / name, "cpu", dtype="float32")
    with torch.no_grad():
        assert_within(model(torch.arange(8)[None]).logits, load_file(FIXTURE / "logits.safetensors")[name], 1e-5)


def test_an_int8_trunk_is_smaller_and_keeps_a_tied_head_once(tmp_path):
    source = save_wide(tmp_path / "source", "granitemoe")
    store = packed(source, tmp_path / "store", "--int8-trunk")
    model, dense = (pagemoe.build_paged(folder, "cpu") for folder in (store, source))
    assert_within(prefill_and_decode(model), prefill_and_decode(dequantised_stock(store, source)), 1e-5)
    held = sum({t.data_ptr(): t.nbytes for t in (*model.parameters(), *model.buffers())}.values())
    assert held == pytest.approx(model.pager.cache.planner.trunk.nbytes, rel=0.03)
    assert held < 0.28 * dense.pager.cache.planner.trunk.nbytes
    assert "lm_head.weight" not in store_tensors(store)
