"""Several ranks against one process on the same global batch."""

import functools

import pytest
import torch
import torch.distributed as dist
from distributed_support import Stack, held_experts, own_gradients, own_part, rows
from training_support import build, optimizer_state

import pagemoe
from support import assert_same_bits, assert_within, load_stock, paged_gradients, save_stock, snapshot

STEPS = 3
LAYOUTS = [
    (2, {}),
    (2, {"expert_parallel": 2}),
    (2, {"lanes": 2}),
    (2, {"zero_stage": 1}),
    (2, {"zero_stage": 2}),
    (4, {"expert_parallel": 4}),
    (4, {"expert_parallel": 2, "lanes": 2, "zero_stage": 2}),
]
MORE_LAYOUTS = [  # for the cheaper model
    (2, {"expert_parallel": 2, "lanes": 2, "zero_stage": 2}),
    (4, {}),
    (4, {"lanes": 4}),
    (4, {"expert_parallel": 2, "zero_stage": 1}),
    (4, {"expert_parallel": 4, "lanes": 2, "zero_stage": 2}),
]


def token_rows(seed, count=5, padded=False):
    """Each row has a different number of labels. On 4 ranks, 5 rows do not divide evenly and 3 leave a rank out."""
    ids = torch.randint(0, 256, (count, 9), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(9) < 9 - padded * torch.arange(count)[:, None]
    labels = ids.masked_fill(~mask | (torch.arange(9) <= torch.arange(count)[:, None] % 3), -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def history(model, batch_of, layout, **settings):
    """The results and gradients of each step, and the final weights. Without a layout, in one process."""
    ranks = None if layout is None else pagemoe.distribute(model, **layout)
    defaults = {"lr": 0.01, "eps": 1e-4, "grad_accum": 2, "max_grad_norm": 0.5, "balance_coef": 0.1, "z_coef": 0.01}
    trainer, results, gradients = pagemoe.Trainer(model, pagemoe.TrainConfig(**defaults | settings)), [], []
    for step in range(STEPS):
        for part in range(trainer.config.grad_accum):
            batch = batch_of(2 * step + part)
            output = trainer(**(ranks.share(batch) if ranks else batch))
            trainer.backward(getattr(output, "loss", output))
        gradients.append(own_gradients(model, ranks) if ranks else paged_gradients(model))
        result = trainer.step()
        results.append([result.loss, result.grad_norm])
    stateful = [name for name in optimizer_state(trainer.optimizer) if isinstance(name, str)]
    held = held_experts(model, ranks) if ranks else None
    return {"results": results, "gradients": gradients, "weights": snapshot(model), "held": held, "state": stateful}


def built_history(folder, layout, method="all", padded=False, resident=3, spill=False, **settings):
    model = build(folder, method, resident=resident)
    if spill:
        planner, solve = model.pager.cache.planner, model.pager.cache.planner.solve

        def spilling(*arguments):
            plan = solve(*arguments)
            plan.spill_trunk_gradients = plan.spill_trunk_state = True
            return plan

        planner.solve = spilling
    found = history(model, lambda seed: token_rows(seed, 3 if seed % 2 else 5, padded), layout, **settings)
    return found | {"spilled": model.pager.cache.trunk_counters.bytes_written}


@functools.cache
def alone(folder, **options):
    return built_history(folder, None, **options)


def own_history(layout, capacity_factor):
    model = Stack((1, 2, 3, 5), dist.get_rank() if layout is not None else 0, top_k=2, capacity_factor=capacity_factor)
    found = history(model, lambda seed: rows(3 if seed == 2 else 23, seed), layout)
    return found | {"dropped": sum(layer.dropped for layer in model.layers)}


def assert_like_one_process(found, expected, gradients=True):
    for own in found:
        assert_within(own["results"], expected["results"], 1e-5)
        assert_within(own["weights"], own_part(expected["weights"], own["held"]), 1e-5)
    for step, whole in enumerate(expected["gradients"] if gradients else ()):
        assert set().union(*(own["gradients"][step] for own in found)) == whole.keys()
        for own in found:
            mine = own["gradients"][step]
            assert_within(mine, own_part({name: whole[name] for name in mine}, own["held"]), 1e-5)


@pytest.mark.parametrize(("size", "layout"), LAYOUTS, ids=str)
def test_a_built_model_trains_as_in_one_process(worlds, tiny, size, layout):
    found, expected, stage = worlds[size](built_history, tiny, layout), alone(tiny), layout.get("zero_stage", 0)
    assert all(norm > 0.5 for _, norm in expected["results"])  # so clipping is at work
    assert_like_one_process(found, expected)
    assert {len(held) for own in found for held in own["held"].values()} == {8 // layout.get("expert_parallel", 1)}
    for name in expected["state"]:
        assert sum(name in own["state"] for own in found) == (1 if stage >= 1 else size)
        assert sum(name in own["gradients"][0] for own in found) == (1 if stage == 2 else size)


@pytest.mark.parametrize(("size", "layout"), LAYOUTS + MORE_LAYOUTS, ids=str)
def test_a_model_of_ones_own_trains_as_rank_0s_would_alone(worlds, size, layout):
    found, expected = worlds[size](own_history, layout, 0.8), own_history(None, 0.8)
    assert_like_one_process(found, expected)
    assert sum(own["dropped"] for own in found) == layout.get("lanes", 1) * expected["dropped"] > 0


@pytest.mark.parametrize(
    "options",
    [{"method": "lora"}, {"method": "experts"}, {"optimizer": "adafactor"}, {"padded": True}],
    ids=str,
)
def test_other_methods_and_padding_on_a_mix(worlds, tiny, options):
    found = worlds[2](built_history, tiny, {"expert_parallel": 2, "lanes": 2, "zero_stage": 2}, **options)
    assert_like_one_process(found, alone(tiny, **options))


@pytest.mark.parametrize("stage", [0, 2])
def test_a_trunk_that_spills_to_disk(worlds, tiny, stage):
    found = worlds[2](built_history, tiny, {"expert_parallel": 2, "zero_stage": stage}, spill=True)
    assert all(own["spilled"] for own in found)
    assert_like_one_process(found, alone(tiny), gradients=False)


def test_stepping_in_backward_without_replicas(worlds, tiny):
    options = {"step_in_backward": True, "grad_accum": 1}
    found = worlds[2](built_history, tiny, {"expert_parallel": 2, "zero_stage": 1}, **options)
    assert_like_one_process(found, alone(tiny, **options), gradients=False)


@pytest.mark.parametrize("family", ["granitemoe", "qwen2_moe", "gpt_oss"])
def test_tied_embeddings_shared_experts_and_biases(worlds, tmp_path, family):
    folder = save_stock(tmp_path, family)
    found = worlds[2](built_history, folder, {"expert_parallel": 2, "zero_stage": 2}, padded=True)
    assert_like_one_process(found, alone(folder, padded=True))


@pytest.mark.parametrize("layout", [{"expert_parallel": 2}, {"lanes": 2}], ids=str)
def test_resident_changes_no_bit_on_several_ranks_either(worlds, tiny_bf16, layout):
    few, every = (worlds[2](built_history, tiny_bf16, layout, resident=resident) for resident in (1, None))
    for key in ("results", "gradients", "weights"):
        assert_same_bits([own[key] for own in few], [own[key] for own in every])


def bare_loop(folder):
    model = build(folder, resident=2).train()
    ranks = pagemoe.distribute(model, expert_parallel=2)
    optimizer, batch = pagemoe.PagedAdamW(model, lr=0.0), token_rows(0, 4)
    output = model(**ranks.share(batch | {"labels": batch["input_ids"]}), output_router_logits=True)
    (output.loss + output.aux_loss).backward()
    optimizer.step()
    optimizer.step()  # averaging again must change nothing
    return output.aux_loss.detach(), own_gradients(model, ranks), held_experts(model, ranks)


def test_a_loop_of_ones_own_gets_the_mean_gradient_and_the_global_balance_loss(worlds, tmp_path):
    folder, batch = save_stock(tmp_path, num_hidden_layers=1), token_rows(0, 4)
    stock = load_stock(folder).train()  # with one layer, its balance loss is the same as a paged model's
    output = stock(**batch | {"labels": batch["input_ids"]}, output_router_logits=True)
    (output.loss + output.aux_loss).backward()
    for balance, gradients, held in worlds[4](bare_loop, folder):
        assert_within(balance, output.aux_loss.detach(), 1e-6)
        assert_within(gradients, own_part({name: p.grad for name, p in stock.named_parameters()}, held), 1e-5)
