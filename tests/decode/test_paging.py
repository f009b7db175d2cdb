"""The compiled loop that pages gives the bits of a resident model, whatever arrives when, and whatever goes wrong."""

import os
import shutil

import numpy as np
import pytest
import torch
from quant_support import calls_to, packed, run, save_wide, step, tokens
from training_support import build, train

import pagemoe
from pagemoe.experts.layer import ExpertLayer
from pagemoe.kernels.cpu.blocks import machine
from pagemoe.kernels.cpu.blocks.program import Frames
from pagemoe.pager import async_io, loan
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.extents import Extent, plan_read
from pagemoe.pager.loan import Loan
from support import assert_same_bits

PIECES = [2, *[1] * 10]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """With the stacked tensors that Granite is published in."""
    folder = save_wide(tmp_path_factory.mktemp("paging"), "granitemoe", num_hidden_layers=3, num_local_experts=8)
    pool = paged(folder, 1).pager.cache.weights
    if not pool.reads.open() or not pool.store.extents((0, 0))[0].file.suits_async_io:
        pytest.skip("needs Linux's asynchronous I/O, and direct I/O in the temporary folder")
    return folder


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(async_io, "_MOST_BLOCKING", 10**9)  # a busy machine may end a read before we look


def paged(folder, resident, **options):
    return pagemoe.build_paged(folder, "cpu", resident=resident, **options).eval()


def decode(model, rows=1):
    """The logits, and how many times a layer's experts were left to Python."""
    with calls_to(ExpertLayer, "decode") as calls:
        logits = run(model, torch.cat([tokens(12, seed) for seed in range(rows)]), PIECES)[0]
    model.pager.cache.weights.table.check()
    return logits, len(calls)


@pytest.mark.parametrize("rows", [1, 5])
def test_any_number_of_slots_gives_the_same_bits_without_python(source, rows):
    expected = decode(paged(source, "100%"), rows)[0]
    for resident in (1, 2, 5, 12, 23):
        found, in_python = decode(model := paged(source, resident), rows)
        assert_same_bits(found, expected)
        assert not in_python and model.pager.stats().peak_resident <= resident


@pytest.mark.parametrize("prefetch", [False, True])
def test_every_use_and_every_byte_is_counted(source, prefetch):
    model = paged(source, 7)
    model.pager.cache.prefetch = prefetch
    cache, before = step(model, tokens(2))[1], model.pager.stats()
    run(model, tokens(10), 1, cache)
    stats = {name: value - before[name] for name, value in dict(model.pager.stats()).items()}
    page = sum(extent.nbytes for extent in model.pager.cache.weights.store.extents((0, 0)))
    assert stats["hits"] + stats["misses"] == 10 * 3 * model.config.num_experts_per_tok and stats["misses"] > 0
    assert stats["bytes_read"] == page * (stats["misses"] - stats["prefetch_hits"] + stats["prefetched"])
    assert (stats["prefetch_hits"] > 0) == prefetch


def test_it_evicts_as_the_page_table_does(source, monkeypatch):
    def misses():
        model = paged(source, 9)
        model.pager.cache.prefetch = False
        run(model, tokens(40), [2, *[1] * 38])
        return model.pager.stats().misses

    compiled = misses()
    monkeypatch.setattr(Loan, "is_possible", False)
    assert compiled == misses()


@pytest.mark.parametrize("flags", [None, ("--quant", "int4")], ids=["dense", "int4"])
def test_the_first_projection_needs_only_a_pages_head(source, tmp_path, flags):
    model = paged(packed(source, tmp_path / "store", *flags) if flags else source, 1)
    kernel, pool = model.pager.layers[0].token_kernel(), model.pager.cache.weights
    with model.pager.cache.in_use(), pool.stream([(0, 0)]) as pages:
        next(pages)
        whole = pool.slots[0].buffer.clone()
    kernel.program.finish()
    frames, x, found = Frames(kernel.program, 1), torch.randn(model.config.hidden_size), []
    for arrived in (len(whole), kernel.head_bytes, kernel.head_bytes - 4):
        page, y = whole.clone(), torch.empty_like(x)
        frames.bases[0, machine.WEIGHTS :] = page.data_ptr(), 0, x.data_ptr(), y.data_ptr()
        page[arrived:] = 255
        code, *rest = frames.arguments(1, 0, guessing=False)
        machine.run(code[: kernel.head_instructions], *rest)
        page.copy_(whole)
        frames.run(1, kernel.head_instructions)
        found.append(y)
    assert torch.equal(found[0], found[1]) and not torch.equal(found[0], found[2])
    assert kernel.head_bytes < 0.75 * len(whole)


def test_a_long_request_is_cut_after_the_head():
    file, size = object(), 3 << 20
    first, second = plan_read([Extent(file, 4096, 0, size)], head=(2 << 20) - 100).requests
    assert (first.offset, first.targets) == (4096, ((True, 0, 2 << 20),))
    assert (second.offset, second.targets) == (4096 + (2 << 20), ((True, 2 << 20, 1 << 20),))


def test_a_packed_store_and_pages_that_training_moved(source, tmp_path):
    store = packed(source, tmp_path / "store", "--quant", "int4")
    found, in_python = decode(paged(store, 4))
    assert_same_bits(found, decode(paged(store, "100%"))[0])
    assert not in_python

    def after_each_step(resident):
        model = build(source, resident=resident)
        logits = [decode(model.eval())[0]]
        trainer = train(model, 1)
        logits.append(decode(model.eval())[0])
        trainer.save(tmp_path / str(resident))
        return [*logits, decode(model)[0], decode(paged(tmp_path / str(resident), resident))[0]]

    assert_same_bits(after_each_step(3), after_each_step(24))


def test_adapters_that_fit_their_pool_need_no_python(source, tmp_path):
    train(build(source, "lora"), 1).save(tmp_path / "run")
    found, in_python = decode(paged(tmp_path / "run", 4, host_memory="16GiB"))
    assert_same_bits(found, decode(paged(tmp_path / "run", "100%"))[0])
    assert not in_python


@pytest.mark.parametrize(("field", "value"), [(loan.FILE, 10**6), (loan.OFFSET, 1), (loan.OFFSET, 1 << 40)])
def test_a_read_that_is_refused_fails_or_falls_short_is_done_again(source, monkeypatch, field, value):
    real, turns = loan._rows, np.random.default_rng(0)

    def spoilt(*arguments):
        for row in real(*arguments):
            row[field] = value if turns.random() < 0.1 else row[field]
            yield row

    monkeypatch.setattr(loan, "_rows", spoilt)
    found, in_python = decode(paged(source, 6))
    assert_same_bits(found, decode(paged(source, "100%"))[0])
    assert in_python


@pytest.mark.parametrize("kept", [1.0, 0.5])
def test_a_source_that_changes_between_tokens_is_an_error(source, tmp_path, kept):
    path = shutil.copytree(source, tmp_path / "source") / "model.safetensors"
    model = paged(path.parent, 3)
    cache, size = run(model, tokens(4), [2, 1, 1])[1], path.stat().st_size
    with path.open("r+b") as file:
        file.write(bytes(size))
        file.truncate(int(size * kept))
    os.utime(path, ns=(1, 1))  # the clock may not have ticked since the file was made
    for _ in range(2):
        with pytest.raises(PagemoeError, match=r"changed while it was in use|is truncated"):
            step(model, tokens(1), cache)
