"""`train_step` takes micro-batches through a layer together: less traffic, the same bits, little more memory."""

import signal
import threading
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from training_support import build, micro_batches, optimizer_state, train

from pagemoe.experts import interleave
from pagemoe.memory import plan as plans
from pagemoe.training.cost import DiskCost
from support import EXPERTS, assert_same_bits, paged_gradients, save_stock, snapshot, token_batch

LAYERS = 4


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_stock(tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYERS)


def one_after_another(trainer, batches):
    """What `train_step` accumulates, through the calls that know nothing of turns."""
    trainer._pending.divisor = sum(map(trainer._weight_of, batches))
    for batch in batches:
        trainer.backward(trainer(**batch).loss)


def gradients_of_step(trainer, batches, monkeypatch):
    found = {}
    monkeypatch.setattr(trainer.optimizer, "step", lambda: found.update(paged_gradients(trainer.model)))
    trainer.optimizer.grad_norm = 0.0
    return found | {"loss": torch.tensor(trainer.train_step(batches).loss)} | found


def dense_batches(count):
    """Long enough to use every expert."""
    return [token_batch(seed, length=40) for seed in range(count)]


@pytest.mark.parametrize(
    ("family", "method", "dtype"),
    [
        ("granitemoe", "all", torch.bfloat16),  # tied embeddings
        ("qwen2_moe", "experts", torch.float32),  # recomputing runs the experts
        ("deepseek_v3", "lora", torch.float32),  # a dense layer
    ],
    ids=str,
)
def test_gradients_have_the_bits_of_one_after_another(tmp_path, monkeypatch, family, method, dtype):
    folder = save_stock(tmp_path, family, dtype=dtype)
    together, apart = (train(build(folder, method, resident=EXPERTS), 1, 1, balance_coef=0.1) for _ in range(2))
    unlabelled = token_batch(1) | {"labels": torch.full((2, 9), -100)}
    batches = [token_batch(2, 1, 5), unlabelled, *micro_batches(3), unlabelled]
    found = gradients_of_step(together, batches, monkeypatch)
    assert together.model.pager.cache.planner.plan.together == len(batches)
    one_after_another(apart, batches)
    loss = apart._pending.loss / apart._pending.divisor
    assert_same_bits(found, paged_gradients(apart.model) | {"loss": torch.tensor(loss)})


def test_weights_do_not_depend_on_how_many_go_together_even_with_dropout(tmp_path, monkeypatch):
    folder, results = save_stock(tmp_path, "granitemoe", attention_dropout=0.3), {}
    for most, resident, seed in ((32, 3, 0), (32, 9, 0), (2, 8, 0), (32, 9, 1)):
        monkeypatch.setattr(plans, "_MOST_TOGETHER", most)
        torch.manual_seed(seed)
        trainer = train(build(folder, resident=resident), 2, 3)
        results[trainer.model.pager.cache.planner.plan.together, seed] = (
            snapshot(trainer.model),
            optimizer_state(trainer.optimizer),
        )
    assert_same_bits([results[2, 0], results[3, 0]], [results[1, 0]] * 2)
    assert not torch.equal(*(results[3, seed][0]["lm_head.weight"] for seed in range(2)))


def test_each_micro_batch_and_step_has_noise_of_its_own(tiny):
    trainer, drawn = train(build(tiny, resident=EXPERTS), 0), []
    trainer.model.model.norm.register_forward_hook(lambda *_: drawn.append(float(torch.rand(()))))
    for step in range(2):
        trainer.train_step(micro_batches(step, 3))
    assert len(set(drawn)) == 6


@pytest.mark.parametrize("resident", [EXPERTS, 2 * EXPERTS + 1])
def test_accumulation_does_not_multiply_traffic(deep, monkeypatch, resident):
    monkeypatch.setattr(plans, "_SMALL_POOL_BYTES", 0)
    together, apart = (train(build(deep, resident=resident), 0, grad_accum=4) for _ in range(2))
    together.train_step(dense_batches(4))
    one_after_another(apart, dense_batches(4))
    apart.step()
    pager, pages = together.model.pager, LAYERS * EXPERTS
    weights, gradients = pager.cache.weights, pager.cache.gradients.pool
    assert weights.counters.bytes_read <= 3 * pages * weights.slot_bytes  # forward, backward and the update
    assert max(gradients.counters.bytes_written, gradients.counters.bytes_read) <= pages * gradients.slot_bytes
    assert 2 * pager.stats().bytes_read < apart.model.pager.stats().bytes_read
    cost = DiskCost.of(pager.cache.planner.plan, "weights", 4)
    assert cost.per_step // 2 < pager.stats().bytes_written <= cost.per_step


class LiveBytes(TorchDispatchMode):
    """The most bytes that the results of torch's operations have held at once, in all the threads that enter it."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result, live = operation(*args, **kwargs or {}), self.counts["live"]
        if not operation.is_view and not operation._schema.is_mutable:
            for storage in (t.untyped_storage() for t in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(t)):
                live[storage] = storage.nbytes()
            self.counts["peak"] = max(self.counts["peak"], sum(live.values()))
        return result


def test_only_one_micro_batch_at_a_time_holds_a_layers_activations(tiny, monkeypatch):
    def peak(batches):
        counts, trainer = {"live": weakref.WeakKeyDictionary(), "peak": 0}, train(build(tiny, resident=EXPERTS), 0)
        backward = trainer._backward

        def counted(**batch):
            with LiveBytes(counts):
                return type(trainer.model).forward(trainer.model, **batch)

        def counted_backward(loss):
            with LiveBytes(counts):
                backward(loss)

        trainer.model.forward, trainer._backward = counted, counted_backward
        trainer.train_step(batches)
        return counts["peak"], trainer.model.pager.cache.planner.plan

    (alone, _), (whole, _) = (peak([token_batch(rows=rows, length=128)]) for rows in (2, 6))
    together, plan = peak([token_batch(seed, length=128) for seed in range(3)])
    [waiting] = (row.device for row in plan.rows if row.label == "waiting micro-batches")
    assert plan.together == 3 and together - alone <= waiting
    assert together - alone < (whole - alone) / 5


@pytest.mark.parametrize("moment", ["forward", "backward", "interrupt"])
def test_a_failure_leaves_no_thread_and_no_gradient(tiny, moment):
    trainer, untouched = (train(build(tiny, resident=EXPERTS), 0, balance_coef=0.1) for _ in range(2))
    calls, norm = [], trainer.model.model.layers[1].input_layernorm

    def fail(*_):
        calls.append(1)
        if len(calls) == 2 and moment == "interrupt":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        elif len(calls) == 2:
            raise MemoryError

    hook = norm.weight.register_hook(fail) if moment == "backward" else norm.register_forward_hook(fail)
    with hook, pytest.raises(KeyboardInterrupt if moment == "interrupt" else MemoryError):
        trainer.train_step(micro_batches(0, 3))
    assert "pagemoe-micro-batch" not in [thread.name for thread in threading.enumerate()]
    assert paged_gradients(trainer.model) == {} and trainer.model.pager.step.records is None
    assert trainer.train_step(micro_batches(0, 3)) == untouched.train_step(micro_batches(0, 3))
    assert_same_bits(snapshot(trainer.model), snapshot(untouched.model))


def test_autocast_reaches_every_micro_batch(tiny):
    trainer, dtypes = train(build(tiny, resident=EXPERTS), 0), set()
    trainer.model.lm_head.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        trainer.train_step(micro_batches(0))
    assert dtypes == {torch.bfloat16} and trainer.model.pager.cache.planner.plan.together == 2


@pytest.mark.parametrize("resident", [EXPERTS - 1, "100%"])
def test_there_are_no_turns_where_they_would_save_nothing(tiny, monkeypatch, resident):
    monkeypatch.setattr(interleave.Interleaver, "run", None)
    plan = train(build(tiny, resident=resident), 1, 3).model.pager.cache.planner.plan
    assert plan.together == 1 and plan.workload.micro_batches == 3


def test_offloading_means_nothing_on_a_cpu(tiny):
    trainers = [train(build(tiny), 1, offload_activations=offload) for offload in (False, True)]
    assert_same_bits(*(snapshot(trainer.model) for trainer in trainers))
    assert trainers[1].model.pager.cache.offload is None
