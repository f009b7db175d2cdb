"""Ctrl-C leaves a model that gives the same bits, and half a gradient or half a step is never trained on."""

import os
import random
import runpy
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from training_support import build, logits_of, micro_batches, train

import pagemoe
from pagemoe.pager.errors import PagemoeError
from support import assert_same_bits, snapshot, token_batch

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
BENCHMARK = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "interrupts.py"))


@pytest.fixture(autouse=True)
def default_handler():
    """A shell's background job starts with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def press(times=1):
    for _ in range(times):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("name", BENCHMARK["CASES"])
def test_real_signals_at_seeded_moments(tiny, name):
    with BENCHMARK["sending_signals"]() as send:
        assert BENCHMARK["outcomes"](tiny, name, 5, send).total() == 5


def test_a_signal_at_any_line_of_the_pager_leaves_the_same_bits_and_no_lock(tiny):
    model, lines, stop = build(tiny, resident=3), 0, None
    watched = ("pagemoe.pager", "pagemoe.experts", "contextlib", "threading", "concurrent")

    def trace(frame, event, _):
        nonlocal lines
        if not frame.f_globals.get("__name__", "").startswith(watched):
            return None
        lines += 1
        if lines == stop:
            press()
        return trace

    def traced():
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            logits_of(model)
        finally:
            sys.settrace(previous)

    expected = logits_of(model)
    traced()
    for stop in random.Random(0).sample(range(1, lines * 3 // 4), 60):  # noqa: B007
        lines, found = 0, []
        with pytest.raises(KeyboardInterrupt):
            traced()
        elsewhere = threading.Thread(target=lambda found=found: found.append(logits_of(model)), daemon=True)
        elsewhere.start()
        elsewhere.join(300)
        assert_same_bits(found, [expected])


@pytest.mark.parametrize("where", ["model.norm", "model.layers.0.input_layernorm"])
@pytest.mark.parametrize("method", ["all", "lora"])
def test_half_a_backward_pass_is_refused_until_it_is_cleared(tiny, where, method):
    model, twin = (build(tiny, method, resident=3).train() for _ in range(2))
    optimizer, theirs = (pagemoe.PagedAdamW(each, lr=0.01) for each in (model, twin))

    def interrupt_later(module, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda _: press())

    where = "model.layers.1.input_layernorm" if method == "lora" else where
    with model.get_submodule(where).register_forward_hook(interrupt_later):
        loss = model(**token_batch()).loss
    with pytest.raises(KeyboardInterrupt):
        loss.backward()
    model(**token_batch()).loss.backward()  # a whole pass on top does not mend it
    with pytest.raises(PagemoeError, match="backward pass stopped half-way"):
        optimizer.step()
    model.zero_grad()
    for each, its in ((model, optimizer), (twin, theirs)):
        each(**token_batch(1)).loss.backward()
        its.step()
    assert_same_bits(snapshot(model), snapshot(twin))


def test_a_trainer_drops_a_step_whose_backward_pass_was_interrupted(tiny):
    trainer, twin = (train(build(tiny, resident=3), 0, grad_accum=2) for _ in range(2))
    first, second = micro_batches(0)
    trainer.backward(trainer(**first).loss)
    with trainer.model.model.norm.weight.register_hook(lambda _: press()), pytest.raises(KeyboardInterrupt):
        trainer.backward(trainer(**second).loss)
    assert trainer.step() is None
    for each in (trainer, twin):
        for batch in (first, second):
            each.backward(each(**batch).loss)
    assert trainer.step() == twin.step()
    assert_same_bits(snapshot(trainer.model), snapshot(twin.model))


@pytest.mark.parametrize("presses", [1, 2])
def test_a_step_finishes_before_one_ctrl_c_and_is_reported_after_two(tiny, tmp_path, monkeypatch, presses):
    trainer, twin = (train(build(tiny, resident=3), 1) for _ in range(2))
    trainer.save(tmp_path / "run")
    update, left = type(trainer.optimizer.rule).update, [presses]

    def interrupted(*arguments):
        press(left.pop() if left else 0)
        update(*arguments)

    monkeypatch.setattr(type(trainer.optimizer.rule), "update", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trainer.train_step(micro_batches(1))
    if presses == 2:
        with pytest.raises(PagemoeError, match="only some weights have changed"):
            trainer.train_step(micro_batches(1))
        trainer.load(tmp_path / "run")
        trainer.train_step(micro_batches(1))
    twin.train_step(micro_batches(1))
    assert trainer.steps == 2
    assert_same_bits(snapshot(trainer.model), snapshot(twin.model))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_does_the_parent_no_harm(tiny):
    trainer = train(build(tiny, resident=2), 1)
    expected = logits_of(trainer.model)
    if not (child := os.fork()):
        refusals = 0
        try:
            signal.alarm(200)
            for use in (lambda: logits_of(trainer.model), trainer.model.state_dict):
                try:
                    use()
                except PagemoeError as error:
                    refusals += "forked child" in str(error)
            trainer.model.pager.close()
        finally:
            os._exit(refusals)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert torch.equal(logits_of(trainer.model), expected)
