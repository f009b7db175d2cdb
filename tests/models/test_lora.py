import pytest
import torch
from training_support import LORA, build, logits_of, train

import pagemoe
from support import assert_same_bits, assert_within, folder_bytes, resident_copy, snapshot, token_batch


@pytest.mark.parametrize("source", ["tiny", "tiny_bf16"])
def test_new_adapters_change_no_logit(request, source):
    folder = request.getfixturevalue(source)
    assert_same_bits(logits_of(build(folder, "lora")), logits_of(build(folder)))


@pytest.mark.parametrize("source", ["tiny", "tiny_bf16"])
def test_attention_and_every_routed_experts_adapters_train_and_nothing_else(request, source):
    folder = request.getfixturevalue(source)
    model, files = build(folder, "lora", resident=2), folder_bytes(folder)
    before, trainer = snapshot(model), train(model, 0, weight_decay=0.0)
    for _ in range(2):
        trainer.train_step([token_batch(rows=4, length=32)])
    assert all(uses > 1 for layer in model.pager.layers.values() for uses in layer.uses)
    adapters = [name for name in before if "lora" in name]
    assert len(adapters) == 2 * (4 + 2) * 2  # layers, projections of attention and of experts, A and B
    for name, tensor in snapshot(model).items():
        changed = tensor != before[name]
        assert changed.flatten(1).any(1).all() if name in adapters else not changed.any(), name
    assert model.pager.cache.weights.counters.bytes_written == 0 and folder_bytes(folder) == files


def test_adapters_follow_their_experts_whatever_slots_they_are_in(tiny):
    model = train(build(tiny, "lora", resident=5), lr=0.05).model
    expected = logits_of(model)
    assert_within(expected, logits_of(resident_copy(tiny, model, LORA.scale)), 1e-5)
    for seed in range(3):
        with torch.no_grad():
            model(**token_batch(seed, rows=1, length=2))
        assert_same_bits(logits_of(model), expected)


def test_a_run_keeps_its_rank(tiny, tmp_path):
    train(build(tiny, "lora"), 1).save(tmp_path / "run")
    with pytest.raises(ValueError, match="rank 3"):
        pagemoe.build_paged(tmp_path / "run", trainable="lora", lora=pagemoe.LoraConfig(rank=4))
