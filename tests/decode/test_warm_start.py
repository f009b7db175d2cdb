"""What a command reads while it imports is used only if it is right, and takes no more room than the plan gives."""

import json
import shutil
from concurrent.futures import wait

import pytest
from training_support import build, logits_of, train

from pagemoe.decode.warm_start import remember, warm_up
from pagemoe.memory import head_start
from pagemoe.memory.machine import Machine
from pagemoe.pager import early
from pagemoe.pager.disk_tier import DiskTier
from support import assert_same_bits, save_stock

SLOTS = 6


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Does what a command does. Returns the logits, and the tensors and pages that came early."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(early, "_LEAST_BYTES", 1000)
    monkeypatch.setattr(early, "_GROUP_BYTES", 2 * 8192)  # two pages

    def start(source, name="model", **options):
        head_start.begin(name, [])
        reads, loads, load = early.current, [], DiskTier.load
        wait([*reads._tensors.values(), *reads._groups])
        tensors = len(reads._tensors)
        model = build(source, **{"resident": SLOTS} | options)
        tensors -= len(reads._tensors)
        with monkeypatch.context() as patch:
            patch.setattr(DiskTier, "load", lambda *given, **how: (loads.append(1), load(*given, **how)))
            warm_up(model)
        assert reads.stop() == 0
        pages, logits = len(model.pager.cache.weights.table.slot_of) - len(loads), logits_of(model)
        remember(model.provenance.checkpoint, model.pager)
        head_start.end()
        return logits, tensors, pages

    yield start
    head_start.end()


@pytest.mark.parametrize(("first", "second", "pages"), [(SLOTS, SLOTS, SLOTS), ("100%", "100%", 16), (SLOTS, 3, 2)])
def test_a_second_start_has_the_trunk_and_the_hot_experts_waiting(tiny, start, first, second, pages):
    expected, *nothing = start(tiny, resident=first)
    logits, tensors, found = start(tiny, resident=second)
    assert (nothing, tensors, found) == ([0, 0], 12, pages)
    assert_same_bits(logits, expected)


@pytest.mark.parametrize("change", ["overwritten", "another folder", "a run", "another dtype"])
def test_what_no_longer_matches_is_not_used(tiny, tmp_path, start, change):
    source, options = shutil.copytree(tiny, tmp_path / "source"), {}
    start(source)
    if change == "a run":
        train(build(source), 1).save(source := tmp_path / "run")
    elif change == "another dtype":
        options = {"dtype": "float64"}
    else:
        source = save_stock(source if change == "overwritten" else tmp_path / "other", initializer_range=0.2)
    logits, _, pages = start(source, **options)
    assert pages == 0
    assert_same_bits(logits, logits_of(build(source, **options)))


@pytest.mark.parametrize("damage", ["cut", "wrong place", "wrong types", "huge"])
def test_a_damaged_manifest_changes_nothing(tiny, tmp_path, start, damage):
    expected, *_ = start(tiny)
    (path,) = (tmp_path / "cache").rglob("*.start.json")
    found = json.loads(path.read_text())
    for page in found["pages"]:
        page[2][0][0][1] += 4
    found |= {"wrong types": {"tensors": [[1, None]]}, "huge": {"slot_bytes": 10**30}}.get(damage, {})
    path.write_text(json.dumps(found)[: 50 if damage == "cut" else None])
    logits, _, pages = start(tiny)
    assert pages == 0
    assert_same_bits(logits, expected)


def test_early_reads_keep_to_the_free_memory_and_the_plan_counts_them_as_its_own(tiny, start, monkeypatch):
    start(tiny)
    monkeypatch.setattr(head_start, "free_ram", lambda: head_start._LEFT_FREE + 50_000)
    _, tensors, pages = start(tiny)
    assert 0 < tensors < 12 and pages == 0
    monkeypatch.setattr("pagemoe.memory.machine.free_ram", lambda: 10 << 30)
    device = build(tiny).device
    head_start.begin("model", [])
    without = Machine.measure(device)
    monkeypatch.setattr(early.current, "stop", lambda: 100 << 20)
    found = Machine.measure(device)
    assert (found.host - found.runtime) - (without.host - without.runtime) == pytest.approx(90 << 20, abs=1 << 20)
