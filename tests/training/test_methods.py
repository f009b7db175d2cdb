"""Each method and optimiser beside torch.optim on a resident copy."""

import re

import pytest
import torch
from training_support import LORA, build, micro_batches, optimizer_state, train

import pagemoe
from pagemoe.experts.module import experts_in
from pagemoe.training.selection import choose_experts
from support import (
    TOP_K,
    assert_same_bits,
    assert_within,
    load_stock,
    paged_gradients,
    resident_copy,
    resident_state,
    snapshot,
    token_batch,
)

CLIP = 0.05
STACK = re.compile(r"model\.layers\.(\d+)\..*\.stacks\.(\w+)\.(\d+)")
REFERENCES = {
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=0.01, eps=1e-4, weight_decay=0.01),
    "adafactor": lambda groups: torch.optim.Adafactor(groups, lr=0.01, weight_decay=0.01),
}


def model_for(folder, method, resident):
    model = build(folder, method.replace("experts-top", "all"), resident=resident)
    if method == "experts-top":
        ids = token_batch()["input_ids"]
        choose_experts(model, [{"input_ids": ids, "attention_mask": torch.ones_like(ids)}], 3)
    return model


def reference_for(folder, paged, method):
    reference = resident_copy(folder, paged, LORA.scale)
    reference.load_state_dict(paged.state_dict(), strict=False)  # the trunk
    for name, parameter in reference.named_parameters():
        stack = STACK.fullmatch(name)
        if method == "experts-top":
            parameter.requires_grad_(not stack or int(stack[3]) in paged.pager.cache.chosen[int(stack[1])])
        elif method != "all":
            parameter.requires_grad_("lora" in name if method == "lora" else bool(stack) or ".mlp.gate." in name)
    return reference


def whole_batch_backward(reference, batches):
    reference.zero_grad()
    loss = reference(**{key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}).loss
    loss.backward()
    return float(loss.detach())


def reference_state(reference, optimizer):
    found = {}
    for name, parameter in reference.named_parameters():
        stack = STACK.fullmatch(name)
        for key, value in optimizer.state.get(parameter, {}).items():
            owner = found.setdefault((int(stack[1]), int(stack[3])) if stack else name, {})
            owner[f"{stack[2]}.{key}" if stack and key != "step" else key] = value.long() if key == "step" else value
    return found


def reference_gradients(reference):
    found = {n: p.grad for n, p in reference.named_parameters() if p.grad is not None and ".stacks." not in n}
    for prefix, module in reference.named_modules():
        if prefix.endswith(".experts"):
            trained = {name for name, stack in module.stacks.items() if any(p.requires_grad for p in stack)}
            found |= {f"{prefix}.{name}": stack for name, stack in module.gradients().items() if name in trained}
    return found


@pytest.mark.parametrize("optimizer", REFERENCES)
@pytest.mark.parametrize("method", ["all", "experts", "lora", "experts-top"])
def test_training_matches_torch_with_accumulation_and_clipping_at_any_resident(tiny, method, optimizer):
    model = model_for(tiny, method, 3)
    reference = reference_for(tiny, model, method)
    expected = REFERENCES[optimizer]([p for p in reference.parameters() if p.requires_grad])
    trainer = train(model, 0, optimizer=optimizer, max_grad_norm=CLIP)
    for step in range(4):
        result, loss = trainer.train_step(micro_batches(step)), whole_batch_backward(reference, micro_batches(step))
        norm = float(torch.nn.utils.clip_grad_norm_(reference.parameters(), CLIP))
        expected.step()
        assert norm > CLIP
        assert (result.loss, result.grad_norm) == pytest.approx((loss, norm), rel=1e-5)
    assert_within(snapshot(model), resident_state(reference), 1e-5)
    state = optimizer_state(trainer.optimizer)
    for owner, tensors in (wanted := reference_state(reference, expected)).items():
        for key, tensor in tensors.items():
            assert_within(state[owner][key], tensor, 1e-4 * float(tensor.abs().max()))
    assert state.keys() == wanted.keys()
    for resident in (1, "100%"):
        other = train(model_for(tiny, method, resident), 4, optimizer=optimizer, max_grad_norm=CLIP)
        assert_same_bits(snapshot(other.model), snapshot(model))
        assert_same_bits(optimizer_state(other.optimizer), state)


def five_steps(model, optimizer):
    for step in range(5):
        model.train()(**token_batch(step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("source", ["tiny", "tiny_bf16"])
def test_weights_after_five_steps_do_not_depend_on_resident(request, source):
    folder, found = request.getfixturevalue(source), []
    for resident in (1, TOP_K, 7, "100%"):
        model = build(folder, resident=resident)
        five_steps(model, pagemoe.PagedAdamW(model, lr=0.01, eps=1e-4))
        found.append(snapshot(model))
    for other in found[1:]:
        assert_same_bits(other, found[0])
    assert not any(torch.equal(tensor, found[0][name]) for name, tensor in snapshot(build(folder)).items())
    if source == "tiny":
        reference = resident_copy(folder)
        five_steps(reference, torch.optim.AdamW(reference.parameters(), lr=0.01, eps=1e-4))
        assert_within(found[0], resident_state(reference), 1e-5)


@pytest.mark.parametrize("method", ["all", "lora"])
def test_gradients_of_uneven_micro_batches_survive_eviction(tiny, method):
    model = build(tiny, method, resident=1)
    trainer = train(model, 0, grad_accum=3)
    for step in range(3):
        reference, batches = reference_for(tiny, model, method), micro_batches(step)
        batches.insert(step, batches[0] | {"labels": torch.full((1, 7), -100)})
        for batch in batches:
            assert trainer.step() is None
            trainer.backward(trainer(**batch).loss)
        loss = whole_batch_backward(reference, batches)
        # The trainer divides by a guess of three times the first count (6), and corrects to the total (9) as it steps.
        found = {name: gradient * 18 / 9 for name, gradient in paged_gradients(model).items()}
        assert_within(found, reference_gradients(reference), 1e-5)
        norm = float(torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0))
        result = trainer.step()
        assert (result.loss, result.grad_norm) == pytest.approx((loss, norm), rel=1e-5)


def test_the_most_used_experts_are_chosen_and_padding_has_no_vote(tiny):
    ids, mask = token_batch(rows=3, length=12)["input_ids"], torch.ones(3, 12, dtype=torch.int64)
    ids[1:, 3:], mask[1:, 3:] = 7, 0
    model = build(tiny)
    choose_experts(model, [{"input_ids": ids, "attention_mask": mask}], 2)
    routers = load_stock(tiny)(ids, attention_mask=mask, output_router_logits=True).router_logits
    for module, logits in zip(experts_in(model), routers, strict=True):
        counts = logits[mask.flatten().bool()].topk(TOP_K).indices.flatten().bincount(minlength=8).tolist()
        assert module.pager.cache.chosen[module.layer] == set(sorted(range(8), key=lambda expert: -counts[expert])[:2])


def test_the_trunk_has_its_own_learning_rate(tiny):
    model = build(tiny, resident=3)
    reference = resident_copy(tiny)
    experts, trunk = ([p for n, p in reference.named_parameters() if (".stacks." in n) == e] for e in (True, False))
    expected = REFERENCES["adamw"]([{"params": experts}, {"params": trunk, "lr": 0.0025}])
    train(model, 3, trunk_lr_factor=0.25, max_grad_norm=None)
    for step in range(3):
        whole_batch_backward(reference, micro_batches(step))
        expected.step()
    assert_within(snapshot(model), resident_state(reference), 1e-5)


@pytest.mark.parametrize(
    ("optimizer", "method"), [("adamw", "all"), ("adafactor", "all"), ("adamw", "lora"), ("adamw", "experts-top")]
)
def test_stepping_in_backward_clips_each_expert_and_the_trunk_alone(tiny, optimizer, method):
    model = model_for(tiny, method, 1)
    reference, parts = reference_for(tiny, model, method), {}
    for name, parameter in reference.named_parameters():
        stack = STACK.fullmatch(name)
        parts.setdefault(stack and (stack[1], stack[3]), []).append(parameter)
    expected = REFERENCES[optimizer]([p for p in reference.parameters() if p.requires_grad])
    trainer = train(model, 0, optimizer=optimizer, max_grad_norm=CLIP, step_in_backward=True)
    for step in range(3):
        result = trainer.train_step(micro_batches(step, 1))
        whole_batch_backward(reference, micro_batches(step, 1))
        norms = torch.stack([torch.nn.utils.clip_grad_norm_(part, CLIP) for part in parts.values()])
        expected.step()
        assert result.grad_norm == pytest.approx(float(norms.norm()), rel=1e-5)
    assert_within(snapshot(model), resident_state(reference), 1e-5)
    assert model.pager.cache.pools["gradients"].counters.bytes_written == 0
    assert model.pager.cache.state.counters.bytes_written > 0
    other = train(model_for(tiny, method, "100%"), 3, 1, optimizer=optimizer, max_grad_norm=CLIP, step_in_backward=True)
    assert_same_bits(snapshot(other.model), snapshot(model))
