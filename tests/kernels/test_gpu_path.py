"""Whole models through the code that a GPU takes: kernels, a host cache, copies that wait for events, offloading.

They run on the stand-in device. `test_cuda_training.py` does the like on a real one.
"""

import threading
import weakref
from unittest import mock

import pytest
import stand_in
import torch
from gpu_support import KERNEL_MARKS
from quant_support import packed
from training_support import build, micro_batches, optimizer_state, train

from pagemoe.experts.executors import tiled_check
from pagemoe.experts.routing import Routing
from pagemoe.kernels import backends, matrix
from pagemoe.memory import plan as plans
from pagemoe.memory.needs import Training
from pagemoe.memory.offload import Offload
from pagemoe.pager.copy_engine import CudaCopyEngine
from pagemoe.pager.pool import Pool
from pagemoe.training import fused
from support import (
    EXPERTS,
    TOP_K,
    assert_same_bits,
    assert_within,
    on_cpu,
    paged_gradients,
    resident_copy,
    resident_state,
    save_stock,
    snapshot,
    token_batch,
)

pytestmark = [*KERNEL_MARKS, pytest.mark.stand_in]

SMALL = {"num_experts": 3, "hidden_size": 16, "head_dim": 4, "moe_intermediate_size": 7}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_stock(tmp_path_factory.mktemp("small"), **SMALL)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Its layers run their experts again when they are recomputed."""
    return save_stock(tmp_path_factory.mktemp("deep"), "qwen2_moe", num_hidden_layers=6)


@pytest.fixture
def counts(monkeypatch):
    """The engine takes its kernels, without the checks that would double their time."""
    for module in (tiled_check, fused):
        monkeypatch.setattr(module, "checked", lambda *_: True)
    with stand_in.triton_capable(), stand_in.counting() as counts:
        yield counts
    assert all(copy.pinned and not copy.from_main_thread for copy in counts.transfers)


def on_device(folder, method="all", **options):
    return build(folder, method, "cuda", **options)


def directions(counts):
    return [copy.direction for copy in counts.transfers]


@pytest.mark.parametrize(("family", "method"), [("qwen3_moe", "lora"), ("gpt_oss", "all")])
def test_logits_and_gradients_match_the_plain_path(tmp_path, monkeypatch, family, method):
    monkeypatch.setattr(tiled_check, "checked", tiled_check.checked if method == "all" else lambda kind: True)
    folder = save_stock(tmp_path, family, **(SMALL if method == "lora" else {"num_local_experts": 3}))
    # A step first, so that adapters matter.
    model, plain = (train(build(folder, method, device), 1, 1).model for device in ("cuda", "cpu"))
    plain.load_state_dict(on_cpu(model.state_dict()))
    with stand_in.triton_capable(), stand_in.counting() as counts:
        (found := model(**token_batch(device="cuda"))).loss.backward()
    (expected := plain(**token_batch())).loss.backward()
    assert_within(found.logits.cpu(), expected.logits, 1e-5)
    assert_within(on_cpu(paged_gradients(model)), paged_gradients(plain), 1e-6)
    assert "outer_kernel" in counts.kernels


def test_a_token_is_multiplied_straight_from_quantised_pages(tmp_path, monkeypatch):
    source = save_stock(tmp_path / "source", num_hidden_layers=1, moe_intermediate_size=32)
    store, token = packed(source, tmp_path / "store", "--quant", "int4"), torch.tensor([[7]])
    expected = build(store, None)(token).logits
    monkeypatch.setattr(matrix, "LEAST_WEIGHTS", 0)
    with stand_in.counting() as counts:
        assert_within(on_device(store, None, resident=1)(token.cuda()).logits.cpu(), expected, 1e-5)
    assert counts.kernels["multiply_kernel"] >= 2 * TOP_K


def test_training_matches_a_resident_model_and_has_the_same_bits_with_two_slots(small, counts):
    settings = {"optimizer": "adamw", "max_grad_norm": None}
    trainer, reference = train(on_device(small), 2, 1, **settings), resident_copy(small)
    optimizer = torch.optim.AdamW(reference.parameters(), lr=0.01, eps=1e-4)
    for step in range(2):
        reference(**micro_batches(step, 1)[0]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_within(on_cpu(trainer.model.state_dict()), resident_state(reference), 1e-5)
    assert {"project_kernel", "outer_kernel", "adamw_kernel"} <= set(counts.kernels)

    counts.transfers.clear()
    paged = train(on_device(small, resident=2), 2, 1, **settings)
    assert set(directions(counts)) == {"up", "down"}
    assert_same_bits(snapshot(paged.model), snapshot(trainer.model))
    assert_same_bits(optimizer_state(paged.optimizer), optimizer_state(trainer.optimizer))


def test_stepping_in_backward_waits_for_the_kernels(small, counts):
    settings = {"optimizer": "adafactor", "step_in_backward": True, "max_grad_norm": 0.01}
    paged, resident = (train(on_device(small, "experts", resident=n), 1, 1, **settings).model for n in (4, None))
    assert_same_bits(snapshot(paged), snapshot(resident))
    assert "adafactor_kernel" in counts.kernels


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_a_wave_of_any_size_is_stepped_in_the_same_few_launches_and_never_waited_for(tmp_path, counts, optimizer):
    found = []
    for experts in (2, 7):
        sizes = {"num_local_experts": experts, "num_experts_per_tok": experts, "num_hidden_layers": 1}
        sizes |= {"intermediate_size": 8}
        folder = save_stock(tmp_path / str(experts), "gpt_oss", layer_types=["full_attention"], **sizes)
        trainer = train(on_device(folder, "experts"), 0, optimizer=optimizer)  # each expert has four tensors
        with mock.patch.object(backends, "runs_triton", lambda _: False):
            trainer.backward(trainer(**token_batch(length=3, device="cuda")).loss)
        step_wave = trainer.optimizer._step_wave

        def counted(number, wave, scales, step_wave=step_wave):
            with stand_in.counting() as counts:
                step_wave(number, wave, scales)
            found.append((len(wave), counts.launches.total(), counts.syncs.total()))

        trainer.optimizer._step_wave = counted
        trainer.optimizer.step()
    assert found == [(experts, found[0][1], 0) for experts in (2, 7)] and 4 <= found[0][1] <= 40


def test_the_first_wave_is_launched_before_any_guess_is_queued_and_ends_in_one_event(deep, monkeypatch):
    model, order = on_device(deep, None, resident=2 * EXPERTS), []
    model(**token_batch(length=40, device="cuda"))
    mark = CudaCopyEngine.mark
    monkeypatch.setattr(CudaCopyEngine, "mark", lambda engine: order.append("mark") or mark(engine))
    monkeypatch.setattr(Pool, "prefetch", lambda *_: order.append("prefetch"))
    monkeypatch.setattr(backends, "launch", lambda *_, **__: order.append("launch"))
    monkeypatch.setattr(tiled_check, "checked", lambda _: True)
    layer, tokens = model.pager.layers[0], torch.ones(EXPERTS, model.config.hidden_size, device="cuda")
    index = torch.arange(EXPERTS).view(-1, 1).repeat(1, TOP_K).cuda()
    with stand_in.triton_capable(), model.pager.cache.in_use():
        layer.run_forward(model.pager.step, Routing(index, EXPERTS), tokens, tokens[:, :TOP_K].contiguous(), [(1, 0)])
    assert order.index("launch") < order.index("prefetch") and order.count("mark") == 1


def test_the_trunks_state_goes_to_ram_before_disk_and_changes_no_bit(small, counts, monkeypatch):
    expected = train(on_device(small), 2, 1, optimizer="adamw")
    monkeypatch.setattr(Training, "trunk_state_bytes", property(lambda _: 1 << 28))
    found = train(on_device(small, device_memory="300MiB"), 2, 1, optimizer="adamw")
    plan = found.model.pager.cache.planner.plan
    assert plan.trunk_state_on_host and not plan.spill_trunk_state
    assert all(state["exp_avg"].is_cpu for state in found.optimizer.state.values())
    assert_same_bits(snapshot(found.model), snapshot(expected.model))


def test_each_layer_arrives_while_the_one_before_computes_and_only_once(deep, monkeypatch):
    monkeypatch.setattr(plans, "_SMALL_POOL_BYTES", 0)
    model = on_device(deep, resident=2 * EXPERTS)
    trainer, pager, seen = train(model, 0), model.pager, []
    for each in pager.layers.values():

        def watched(*arguments, each=each, backward=each.backward):
            dirty, weights = pager.cache.gradients.pool.table.dirty, pager.cache.weights.counters
            seen.append(({layer for layer, _ in dirty}, weights.misses - weights.prefetch_hits))
            return backward(*arguments)

        each.backward = watched
    trainer.backward(trainer(**token_batch(length=40, device="cuda")).loss)
    # Only the first layer was ever waited for, and each layer's gradients left as soon as they were whole.
    assert seen == [(set(), len(pager.layers[0].last_routed))] * 6
    used = [len(each.last_routed) for each in pager.layers.values()]
    assert pager.stats().misses <= 2 * sum(used) - used[-1]  # the last layer is still there for its backward


def test_uploads_do_not_queue_behind_downloads(small, monkeypatch, counts):
    pager, uploaded = train(on_device(small, resident=6), 0).model.pager, threading.Event()
    copy, keys = CudaCopyEngine.copy, [(layer, expert) for layer in range(2) for expert in range(3)]

    def blocked(copy_engine, target, source, after):
        if target.is_cpu:
            assert uploaded.wait(20)
        copy(copy_engine, target, source, after)

    monkeypatch.setattr(CudaCopyEngine, "copy", blocked)
    with pager.cache.in_use():
        with pager.cache.gradients.pool.stream(keys, write=True) as pages:
            assert len(list(pages)) == 6
        pager.cache.gradients.pool.write_back(keys)
        with pager.cache.weights.stream(keys) as pages:
            assert len(list(pages)) == 6 and directions(counts) == ["up"] * 6
    uploaded.set()
    pager.close()
    assert directions(counts)[6:] == ["down"] * 6 and not stand_in.pinned


@pytest.mark.parametrize("count", [1, 3])
def test_offloaded_activations_leave_the_device_and_change_nothing(deep, count):
    results, alive = [], []
    for offload in (False, True):
        model, inputs, counts = on_device(deep, resident=2 * EXPERTS), [], []
        for layer in model.model.layers:
            layer.register_forward_hook(lambda _, __, y, inputs=inputs: inputs.append(weakref.ref(y.untyped_storage())))
        model.model.norm.register_forward_hook(lambda *_, i=inputs, c=counts: c.append(sum(bool(r()) for r in i)))
        trainer = train(model, 2, count, offload_activations=offload)
        results.append((snapshot(model), optimizer_state(trainer.optimizer)))
        alive.append(counts[0])
        assert model.pager.cache.planner.plan.together == count
        model.pager.close()
        assert not stand_in.pinned
    assert_same_bits(*results)
    assert alive[0] >= 5 * count and alive[1] <= count + 3


def test_the_plan_has_a_cublas_workspace_for_each_thread_that_takes_turns(small):
    plan = train(on_device(small, resident=3), 1, 3).model.pager.cache.planner.plan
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
    offload = train(on_device(small), 1, 1, offload_activations=True).model.pager.cache.offload
    hidden = torch.zeros(7, 16).to("cuda").fill_(3)  # the fill is only queued
    hooks = offload.of(hidden)
    returned = hooks.unpack_hook(hooks.pack_hook(hidden))
    assert returned.data_ptr() != hidden.data_ptr() and (returned == 3).all()
