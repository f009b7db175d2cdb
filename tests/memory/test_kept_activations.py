"""Layers keep their activations where a budget has room, which saves recomputing them and changes no bit."""

from dataclasses import replace

import pytest
import torch
from mixer_support import MIXERS, save_kind

import pagemoe
from support import assert_same_bits, paged_gradients, save_stock, snapshot, token_batch


def planned(folder, tokens, **budget):
    model = pagemoe.build_paged(folder, "cpu", **budget).train()
    model.pager.cache.planner.begin_training(tokens=tokens)
    return model, model.pager.cache.planner


def count_runs(model):
    runs = []
    for layer in model.base_model.layers:
        next(m for m in layer.children() if "Norm" in type(m).__name__).register_forward_hook(lambda *_: runs.append(1))
    return runs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", MIXERS)
def test_kept_layers_give_the_same_bits_within_the_planned_bytes(tmp_path, kind, dtype, monkeypatch):
    folder, ids, found, saved = save_kind(tmp_path, kind), token_batch(length=40)["input_ids"], [], {}

    def measuring(pack, unpack):
        def note(tensor):
            storage = tensor.untyped_storage()
            saved.setdefault(pack, {})[storage.data_ptr()] = storage.nbytes()
            return pack(tensor)

        return torch.autograd.graph.saved_tensors_hooks(note, unpack)

    monkeypatch.setattr("pagemoe.models.recompute.saved_tensors_hooks", measuring)
    for budget in (None, "64GiB"):
        assert not saved
        model, planner = planned(folder, ids.numel(), dtype=dtype, host_memory=budget)
        model(ids, labels=ids).loss.backward()
        found.append(paged_gradients(model))
    assert_same_bits(*found)
    assert len(saved) == planner.plan.kept_layers
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    for layer in saved.values():
        assert sum(size for at, size in layer.items() if at not in weights) <= planner.trunk.kept_bytes(ids.numel())


def test_passes_share_the_room_and_backward_gives_it_back(tmp_path):
    ids = token_batch()["input_ids"]
    model, planner = planned(save_stock(tmp_path), ids.numel(), host_memory="64GiB")
    runs, layers = count_runs(model), len(model.base_model.layers)
    for passes, recomputed in ((1, 0), (2, layers), (1, 0)):
        runs.clear()
        loss = sum(model(ids, labels=ids).loss for _ in range(passes))
        loss.backward()
        assert len(runs) == passes * layers + recomputed
    plan, size = planner.plan, planner.trunk.kept_bytes(ids.numel())
    planner.budget = replace(planner.budget, host_memory=plan.total("device") + plan.total("host") - size // 2)
    tighter = planner.solve(planner.workload)
    assert (tighter.kept_layers, tighter.slots) == (layers - 1, plan.slots)


def test_a_process_over_its_budget_gives_up_kept_layers_before_slots(tmp_path):
    _, planner = planned(save_stock(tmp_path), 18, host_memory="64GiB", resident=3)
    plan, size = planner.plan, planner.trunk.kept_bytes(18)
    smaller = plan.without(size)
    assert (smaller.kept_layers, smaller.slots) == (plan.kept_layers - 1, plan.slots)
    assert plan.spare_bytes - smaller.spare_bytes == plan.total("device") - smaller.total("device") == size
    least = smaller.without(1 << 40).without(1)
    assert (least.kept_layers, least.spare_bytes) == (0, 0)


def test_nothing_is_kept_until_thawed_experts_have_their_pools(tmp_path):
    ids = token_batch()["input_ids"]
    model = pagemoe.build_paged(save_stock(tmp_path), "cpu", trainable=None, host_memory="64GiB").requires_grad_(True)
    runs, layers = count_runs(model.train()), len(model.base_model.layers)
    for expected in (2 * layers, layers):
        runs.clear()
        model(ids, labels=ids).loss.backward()
        assert len(runs) == expected


@pytest.mark.parametrize("method", ["all", "lora"])
def test_the_cpus_kernels_train_to_the_same_bits_in_any_budget(tmp_path, method):
    """Wide and long enough for every kernel, with micro-batches that are interleaved."""
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "head_dim": 128, "max_position_embeddings": 512}
    folder, found = save_stock(tmp_path, dtype=torch.bfloat16, initializer_range=0.02, **sizes), []
    for budget in ({"resident": 1}, {"host_memory": "64GiB"}):
        model = pagemoe.build_paged(folder, "cpu", trainable=method, **budget)
        trainer = pagemoe.Trainer(model, pagemoe.TrainConfig(grad_accum=2))
        for step in range(2):
            trainer.train_step([token_batch(2 * step + n, rows=1, length=260) for n in range(2)])
        assert bool(model.pager.cache.planner.plan.kept_layers) == ("host_memory" in budget)
        found.append(snapshot(model))
    assert_same_bits(*found)
