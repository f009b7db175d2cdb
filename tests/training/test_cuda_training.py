"""The core parity tests on a real GPU: every tier, delayed streams, and peak memory."""

import pytest
import torch
from training_support import LORA, optimizer_state

import pagemoe
from pagemoe.kernels import backends
from pagemoe.memory.plan import MemoryPlanner
from pagemoe.pager.copy_engine import CudaCopyEngine
from pagemoe.pager.slots import allocate_slots
from pagemoe.units import MIB
from support import (
    EXPERTS,
    assert_same_bits,
    assert_within,
    load_stock,
    paged_gradients,
    poison_free_slots,
    save_stock,
    snapshot,
    token_batch,
)

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:.*failed the check")]

SPIN_CYCLES = 2_000_000  # about a millisecond
WIDE = {"hidden_size": 256, "moe_intermediate_size": 160, "head_dim": 64, "num_hidden_layers": 4}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_stock(tmp_path_factory.mktemp("wide"), dtype=torch.bfloat16, initializer_range=0.02, **WIDE)


def on_gpu(batch):
    return {name: tensor.cuda() for name, tensor in batch.items()}


def trained(folder, method="all", *, count=3, length=90, options=None, **settings):
    model = pagemoe.build_paged(
        folder, "cuda", trainable=method, lora=LORA if method == "lora" else None, **options or {}
    )
    trainer = pagemoe.Trainer(model, pagemoe.TrainConfig(lr=0.01, **settings))
    poison_free_slots(model.pager)
    # The fused attention kernels do not promise the same gradients twice.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        for step in range(3):
            trainer.train_step([on_gpu(token_batch(step * count + n, length=length)) for n in range(count)])
    return trainer


def outcome(trainer):
    return snapshot(trainer.model), optimizer_state(trainer.optimizer)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "qwen2_moe", "gpt_oss", "nemotron_h"])
def test_logits_and_gradients_match_stock(tmp_path, family):
    folder, batch = save_stock(tmp_path, family), on_gpu(token_batch(length=70))
    model, stock = pagemoe.build_paged(folder, "cuda", resident=3).train(), load_stock(folder).cuda().train()
    found, expected = model(**batch), stock(**batch, use_cache=False)
    assert_within(found.logits, expected.logits, 1e-4)
    found.loss.backward()
    expected.loss.backward()
    assert_within(paged_gradients(model), {n: p.grad for n, p in stock.named_parameters() if p.grad is not None}, 1e-5)


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize("resident", [1, 3, 2 * EXPERTS])
@pytest.mark.parametrize(("method", "optimizer"), [("all", "adamw"), ("all", "adafactor"), ("lora", "adamw")])
def test_every_tier_gives_the_bits_of_a_resident_model(wide, monkeypatch, method, optimizer, resident, tier):
    expected = outcome(trained(wide, method, optimizer=optimizer))
    if tier == "disk":
        monkeypatch.setattr(MemoryPlanner, "_traffic", lambda self, plan: -plan.together)
        solve = MemoryPlanner.solve

        def with_two_frames(problem):
            plan = solve(problem)
            plan.frames, plan.spill_trunk_state = dict.fromkeys(plan.frames, 2), True
            return plan

        monkeypatch.setattr(MemoryPlanner, "solve", with_two_frames)
    trainer = trained(wide, method, optimizer=optimizer, options={"resident": resident})
    assert_same_bits(outcome(trainer), expected)
    assert tier == "host" or trainer.model.pager.stats().bytes_written > 0


@pytest.mark.parametrize("late", ["compute", "copies"])
@pytest.mark.parametrize("settings", [{"offload_activations": True}, {"step_in_backward": True, "count": 1}], ids=str)
def test_delayed_streams_change_nothing(wide, monkeypatch, late, settings):
    expected, launch, copy = (
        outcome(trained(wide, **settings | {"offload_activations": False})),
        backends.launch,
        CudaCopyEngine.copy,
    )

    def late_launch(*arguments, **options):
        torch.cuda._sleep(SPIN_CYCLES)
        launch(*arguments, **options)

    def late_copy(copy_engine, target, source, after):
        with torch.cuda.stream(copy_engine._up if target.is_cuda else copy_engine._down):
            torch.cuda._sleep(SPIN_CYCLES)
        copy(copy_engine, target, source, after)

    monkeypatch.setattr(
        *((backends, "launch", late_launch) if late == "compute" else (CudaCopyEngine, "copy", late_copy))
    )
    for resident in (3, EXPERTS + 1):
        assert_same_bits(outcome(trained(wide, options={"resident": resident}, **settings)), expected)


@pytest.mark.parametrize("offload", [False, True])
def test_peak_device_memory_is_within_the_budget(tmp_path, offload):
    shape = {"hidden_size": 512, "moe_intermediate_size": 1024, "num_experts": 32, "num_hidden_layers": 8}
    folder, budget = save_stock(tmp_path, dtype=torch.bfloat16, initializer_range=0.02, **WIDE | shape), 512 * MIB
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    trainer = trained(folder, length=256, options={"device_memory": budget}, offload_activations=offload)
    assert not trainer.model.pager.cache.holds_everything and trainer.model.pager.cache.planner.plan.together == 3
    assert torch.cuda.max_memory_allocated() - before <= budget


def test_new_slots_are_not_reserved_beside_the_old():
    device = torch.device("cuda", 0)
    allocate_slots(200, MIB, device)
    before = torch.cuda.memory_reserved()
    allocate_slots(220, MIB, device)
    assert torch.cuda.memory_reserved() - before < 100 * MIB
