"""Whole models through the code that a GPU takes: kernels, a host cache, copies that wait for events, offloading.

Without a GPU the kernels are interpreted and `LateGpu` is the device.
"""

import threading
import weakref
from unittest import mock

import pytest
import torch
from gpu_support import KERNEL_MARKS, ON_GPU, LateGpu, kernels_in_use
from training_support import build, micro_batches, optimizer_state, train

from pagemoe.experts.executors import tiled_check
from pagemoe.memory import plan as plans
from pagemoe.memory.offload import Offload
from pagemoe.training import fused
from support import (
    EXPERTS,
    assert_same_bits,
    assert_within,
    paged_gradients,
    resident_copy,
    resident_state,
    save_stock,
    snapshot,
    token_batch,
)

pytestmark = [*KERNEL_MARKS, pytest.mark.skipif(ON_GPU, reason="test_cuda_training.py does this on the real device")]

SMALL = {"num_experts": 3, "hidden_size": 16, "head_dim": 4, "moe_intermediate_size": 7}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_stock(tmp_path_factory.mktemp("small"), **SMALL)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Its layers run their experts again when they are recomputed."""
    return save_stock(tmp_path_factory.mktemp("deep"), "qwen2_moe", num_hidden_layers=6)


@pytest.fixture
def launched(monkeypatch):
    for module in (tiled_check, fused):
        monkeypatch.setattr(module, "checked", lambda *_: True)
    with kernels_in_use() as launched:
        yield launched


def on_late_gpu(folder, method="all", **options):
    model, gpu = build(folder, method, **options), LateGpu()
    gpu.adopt(model.pager)
    return model, gpu


@pytest.mark.parametrize(("family", "method"), [("qwen3_moe", "lora"), ("gpt_oss", "all")])
def test_logits_and_gradients_match_the_plain_path(tmp_path, monkeypatch, family, method):
    monkeypatch.setattr(tiled_check, "checked", tiled_check.checked if method == "all" else lambda kind: True)
    folder = save_stock(tmp_path, family, **(SMALL if method == "lora" else {"num_local_experts": 3}))
    model, plain = (train(build(folder, method), 1, 1).model for _ in range(2))  # a step, so that adapters matter
    with kernels_in_use() as launched:
        (found := model(**token_batch())).loss.backward()
    (expected := plain(**token_batch())).loss.backward()
    assert_within(found.logits, expected.logits, 1e-5)
    assert_within(paged_gradients(model), paged_gradients(plain), 1e-6)
    assert "outer_kernel" in launched


def test_training_matches_a_resident_model_and_has_the_same_bits_on_a_late_gpu(small, launched):
    settings = {"optimizer": "adamw", "max_grad_norm": None}
    trainer, reference = train(build(small), 2, 1, **settings), resident_copy(small)
    optimizer = torch.optim.AdamW(reference.parameters(), lr=0.01, eps=1e-4)
    for step in range(2):
        reference(**micro_batches(step, 1)[0]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_within(snapshot(trainer.model), resident_state(reference), 1e-5)
    assert {"project_kernel", "outer_kernel", "adamw_kernel"} <= set(launched)

    model, gpu = on_late_gpu(small, resident=2)
    with gpu.running():
        late = train(model, 2, 1, **settings)
    assert_same_bits(snapshot(model), snapshot(trainer.model))
    assert_same_bits(optimizer_state(late.optimizer), optimizer_state(trainer.optimizer))
    assert {"up", "down"} == set(gpu.copies)


def test_stepping_in_backward_waits_for_the_kernels(small, launched):
    settings = {"optimizer": "adafactor", "step_in_backward": True, "max_grad_norm": 0.01}
    model, gpu = on_late_gpu(small, "experts", resident=4)
    with gpu.running():
        train(model, 1, 1, **settings)
    assert_same_bits(snapshot(model), snapshot(train(build(small, "experts"), 1, 1, **settings).model))
    assert "adafactor_kernel" in launched


def test_each_layer_arrives_while_the_one_before_computes_and_only_once(deep, monkeypatch):
    monkeypatch.setattr(plans, "_SMALL_POOL_BYTES", 0)
    model, _ = on_late_gpu(deep, resident=2 * EXPERTS)
    trainer, pager, seen = train(model, 0), model.pager, []
    for each in pager.layers.values():

        def watched(*arguments, each=each, backward=each.backward):
            dirty, weights = pager.cache.gradients.pool.table.dirty, pager.cache.weights.counters
            seen.append(({layer for layer, _ in dirty}, weights.misses - weights.prefetch_hits))
            return backward(*arguments)

        each.backward = watched
    trainer.backward(trainer(**token_batch(length=40)).loss)
    # Only the first layer was ever waited for, and each layer's gradients left as soon as they were whole.
    assert seen == [(set(), len(pager.layers[0].last_routed))] * 6
    used = [len(each.last_routed) for each in pager.layers.values()]
    assert pager.stats().misses <= 2 * sum(used) - used[-1]  # the last layer is still there for its backward


def test_uploads_do_not_queue_behind_downloads(small):
    model, gpu = on_late_gpu(small, resident=6)
    pager, copy, uploaded = train(model, 0).model.pager, gpu.copy, threading.Event()

    def blocked(target, source, after):
        if gpu._pins_over(target):
            assert uploaded.wait(20)
        copy(target, source, after)

    gpu.copy, keys = blocked, [(layer, expert) for layer in range(2) for expert in range(3)]
    with pager.cache.in_use():
        with pager.cache.gradients.pool.stream(keys, write=True) as pages:
            assert len(list(pages)) == 6
        pager.cache.gradients.pool.write_back(keys)
        with pager.cache.weights.stream(keys) as pages:
            assert len(list(pages)) == 6 and gpu.copies == ["up"] * 6
    uploaded.set()
    pager.close()
    assert gpu.copies[6:] == ["down"] * 6 and not gpu.pinned


@pytest.mark.parametrize("count", [1, 3])
def test_offloaded_activations_leave_the_device_and_change_nothing(deep, count):
    results, alive = [], []
    for offload in (False, True):
        (model, gpu), inputs, counts = on_late_gpu(deep, resident=2 * EXPERTS), [], []
        for layer in model.model.layers:
            layer.register_forward_hook(lambda _, __, y, inputs=inputs: inputs.append(weakref.ref(y.untyped_storage())))
        model.model.norm.register_forward_hook(lambda *_, i=inputs, c=counts: c.append(sum(bool(r()) for r in i)))
        trainer = train(model, 2, count, offload_activations=offload)
        results.append((snapshot(model), optimizer_state(trainer.optimizer)))
        alive.append(counts[0])
        assert model.pager.cache.planner.plan.together == count
        model.pager.close()
        assert not gpu.pinned
    assert_same_bits(*results)
    assert alive[0] >= 5 * count and alive[1] <= count + 3


def test_the_plan_has_a_cublas_workspace_for_each_thread_that_takes_turns(small):
    plan = train(on_late_gpu(small, resident=3)[0], 1, 3).model.pager.cache.planner.plan
    assert plan.together == 3
    assert next(row.device for row in plan.rows if row.label == "waiting micro-batches") > 2 * (32 << 20)


def test_an_offload_works_where_memory_cannot_be_pinned():
    link, hidden = mock.Mock(copy=lambda target, source, _: target.copy_(source)), torch.rand(7, 16)
    link.pin.side_effect = RuntimeError("out of memory")
    with pytest.warns(UserWarning, match="could not all be pinned"):
        hooks = Offload(link, plans.Pages(2, 4096)).of(hidden)
        returned = hooks.unpack_hook(hooks.pack_hook(hidden))
    assert returned.data_ptr() != hidden.data_ptr() and torch.equal(returned, hidden)


def test_an_offload_waits_for_the_kernel_that_writes_its_tensor(small):
    model, gpu = on_late_gpu(small)
    pager, hidden, go = train(model, 1, 1, offload_activations=True).model.pager, torch.zeros(7, 16), threading.Event()
    gpu._stream.submit(lambda: (go.wait(20), hidden.fill_(3)))
    hooks = pager.cache.offload.of(hidden)
    parked = hooks.pack_hook(hidden)
    threading.Timer(0.05, go.set).start()
    returned = hooks.unpack_hook(parked)
    assert returned.data_ptr() != hidden.data_ptr() and (returned == 3).all()
