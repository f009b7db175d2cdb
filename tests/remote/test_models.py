"""Whole models whose layers are on servers."""

import os
import shutil
from contextlib import closing

import pytest
import torch
from remote_support import Server, wait_until
from safetensors.torch import load_file, save_file
from serving_support import drain, random_prompt, reply_of, stock_tokens, submit
from training_support import LORA, build, cli, logits_of, micro_batches, text_file, train, train_words

import pagemoe
from pagemoe.decode.warm_start import remember, warm_up
from pagemoe.experts.module import experts_in
from pagemoe.pager.errors import PagemoeError
from pagemoe.remote import fingerprint
from pagemoe.remote.layer import RemoteExpertLayer
from pagemoe.serving.service import Service
from support import assert_same_bits, load_stock, paged_gradients, resident_copy, save_stock, snapshot, token_batch

PROMPT = torch.tensor([list(b"Remote experts")])


def generated(model, at_step=lambda step: None):
    """Tokens and logits. `at_step` runs between two tokens."""

    def watch(ids, scores):
        at_step(ids.shape[1] - PROMPT.shape[1])
        return scores

    torch.manual_seed(0)
    options = {"do_sample": True, "min_new_tokens": 12, "max_new_tokens": 12, "logits_processor": [watch]}
    output = model.generate(PROMPT, output_logits=True, return_dict_in_generate=True, **options)
    return output.sequences, torch.stack(output.logits)


def resident_layers(model):
    return {layer for layer, _ in model.pager.cache.weights.table.slot_of}


def changed_copy(folder, to, key="model.layers.1.mlp.experts.5.down_proj.weight"):
    """The same checkpoint but for the last bit of one weight."""
    path = shutil.copytree(folder, to) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors[key].view(torch.int32)[3, 3] ^= 1
    save_file(tensors, path, {"format": "pt"})
    return to


def test_a_model_split_over_two_servers_generates_the_same_also_when_one_is_killed(wide, wide_server, monkeypatch):
    expected, fused, decode = generated(build(wide, None)), [], RemoteExpertLayer.decode
    monkeypatch.setattr(
        RemoteExpertLayer, "decode", lambda layer, *rest: fused.append(layer.index) or decode(layer, *rest)
    )
    with Server(wide, "--layers", 2) as second:
        model = build(wide, None, remote=[wide_server.address, second.address])
        assert_same_bits(generated(model), expected)
        assert fused == [0, 1, 2] * 11
        assert resident_layers(model) == {3} and model.pager.stats().slots == 8
        assert_same_bits(generated(model, lambda step: step == 5 and second.kill()), expected)
    assert resident_layers(model) == {2, 3} and model.pager.stats().slots == 16


def test_a_replica_comes_before_the_disk_and_a_restarted_server_is_used_again(tiny, steady, fragile, caplog):
    expected = generated(build(tiny, None))
    assert torch.equal(expected[0], generated(load_stock(tiny))[0])
    paired, alone = (build(tiny, None, remote=[fragile.address, *more]) for more in ([steady.address], []))
    assert_same_bits(generated(paired, lambda step: step == 5 and fragile.kill()), expected)
    assert paired.pager.stats().bytes_read == 0
    assert_same_bits(generated(alone), expected)
    assert resident_layers(alone) == {0, 1}
    assert [m.split(": ")[1] for m in caplog.messages] == [
        f"using {other} in place of {fragile.address}" for other in ("a replica", "the disk")
    ]
    fragile.start()
    wait_until(lambda: logits_of(alone) is not None and "is back" in caplog.text)
    assert_same_bits(generated(alone), expected)
    assert resident_layers(alone) == {0} and alone.pager.stats().slots == 8


def test_a_batch_of_replies_outlives_its_server(tiny, fragile):
    with closing(Service(str(tiny), device="cpu", max_batch=3, remote=[fragile.address])) as service:
        service.warm_up()
        prompts = [random_prompt(4 + seed, seed) for seed in range(3)]
        sequences = [submit(service, prompt, 6) for prompt in prompts]
        for _ in range(3):
            service.scheduler.step()
        assert resident_layers(service.model) == {0}
        fragile.kill()
        drain(service)
        assert list(map(reply_of, sequences)) == [stock_tokens(tiny, prompt, 6) for prompt in prompts]


def test_a_warm_start_loads_only_the_hot_experts_that_no_server_holds(tiny, fragile, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first, second = (build(tiny, None, resident=6, remote=[fragile.address]) for _ in range(2))
    generated(first)
    remember(first.provenance.checkpoint, first.pager)
    warm_up(second)
    assert resident_layers(second) == {0}


def test_a_slow_server_is_waited_for_once(tiny, fragile, monkeypatch, caplog):
    monkeypatch.setenv("PAGEMOE_REMOTE_TIMEOUT", "1.5")
    model = build(tiny, None, remote=[fragile.address])
    with fragile.stalled():
        assert_same_bits(generated(model), generated(build(tiny, None)))
    assert len(caplog.messages) == 1 and "no answer within 1.5 s" in caplog.text


def test_falling_back_stays_within_the_budget(tiny, fragile):
    options = {"resident": "100%", "max_context": 32, "remote": [fragile.address]}
    budget = build(tiny, None, **options).pager.cache.planner.plan.total("device")
    model = build(tiny, None, device_memory=budget, **options)
    fragile.kill()
    assert_same_bits(logits_of(model), logits_of(build(tiny, None)))
    assert model.pager.stats().slots == 8


def test_with_no_server_and_no_disk_the_error_names_both(tiny, steady, fragile, tmp_path, caplog):
    folder = shutil.copytree(tiny, tmp_path / "model")
    model = build(folder, None, remote=[fragile.address])
    logits_of(model)
    model.pager.layers[0].forward = lambda step, hidden, *_: hidden  # it would meet the disk first
    fragile.kill()
    os.truncate(folder / "model.safetensors", 100)
    with pytest.raises(PagemoeError, match=f"layer 1: {fragile.address}: UNAVAILABLE.*the disk: .*model.safetensors"):
        logits_of(model)

    with pytest.raises(PagemoeError, match=f"cannot use the expert server at {fragile.address}: UNAVAILABLE: Failed"):
        build(tiny, remote=[fragile.address])
    assert build(tiny, remote=[fragile.address, steady.address]).pager.cache.elsewhere == {0, 1}
    assert f"starting without the expert server at {fragile.address}" in caplog.text


def test_other_weights_are_refused(tiny, tiny_bf16, steady, wide_server, tmp_path):
    with pytest.raises(PagemoeError, match="does not hold this model's weights for layer 1"):
        build(changed_copy(tiny, tmp_path / "changed"), remote=[steady.address])
    with pytest.raises(PagemoeError, match="serves qwen3_moe in float32, and this is qwen3_moe in bfloat16"):
        build(tiny, dtype="bfloat16", remote=[steady.address])
    with pytest.raises(PagemoeError, match="does not hold this model's weights"):
        build(save_stock(tmp_path / "gelu", hidden_act="gelu"), remote=[steady.address])
    with pytest.raises(PagemoeError, match="serves another model"):
        build(save_stock(tmp_path / "short", num_hidden_layers=1), remote=[steady.address])
    with pytest.raises(PagemoeError, match="a list of addresses"):
        build(tiny, remote=steady.address)


def test_a_server_that_restarts_with_other_weights_is_not_used(tiny, fragile, tmp_path, caplog):
    model = build(tiny, None, remote=[fragile.address])
    fragile.kill()
    fragile.start(changed_copy(tiny, tmp_path / "changed"))
    try:
        assert_same_bits(logits_of(model), logits_of(build(tiny, None)))
    finally:
        fragile.kill()
    assert "holds other weights for layer 1" in caplog.text and 1 in resident_layers(model)


def test_experts_that_change_after_the_check_are_refused(tiny, steady):
    model = build(tiny, remote=[steady.address])
    expected, state = logits_of(model), snapshot(model)
    model.load_state_dict(state)
    assert_same_bits(logits_of(model), expected)
    state["model.layers.1.mlp.experts.down_proj"][0, 0, 0] += 1
    model.load_state_dict(state)
    with pytest.raises(PagemoeError, match="layer 1 have been changed"):
        logits_of(model)
    with pytest.raises(PagemoeError, match="layer 0 have been changed or cast"):
        logits_of(build(tiny, remote=[steady.address]).bfloat16())


def test_a_fingerprint_is_remembered_until_its_file_changes(tiny, steady, tmp_path, monkeypatch):
    folder, read, whole = shutil.copytree(tiny, tmp_path / "model"), [], fingerprint.fingerprint
    monkeypatch.setattr(fingerprint, "_WORTH_KEEPING_BYTES", 0)
    monkeypatch.setattr(fingerprint, "fingerprint", lambda layer: read.append(layer.index) or whole(layer))
    for _ in range(2):
        build(folder, remote=[steady.address])
    assert read == [0, 1]
    shutil.copyfile(changed_copy(tiny, tmp_path / "changed") / "model.safetensors", folder / "model.safetensors")
    with pytest.raises(PagemoeError, match="does not hold"):
        build(folder, remote=[steady.address])


def test_more_tokens_than_a_server_takes_go_in_pieces(tiny, steady):
    model, stock, batch = build(tiny, remote=[steady.address]), load_stock(tiny), token_batch(rows=5, length=30)
    for each in (model, stock):
        each(**batch).loss.backward()
    expected = {name: p.grad for name, p in stock.named_parameters() if ".experts." not in name}
    torch.testing.assert_close(paged_gradients(model), expected)
    assert model.pager.stats().bytes_read == 0


def test_no_server_is_blamed_for_an_input_that_is_not_finite(tiny, steady, caplog):
    model = build(tiny, None, remote=[steady.address])
    assert model(inputs_embeds=torch.full((1, 3, 32), torch.nan)).logits.isnan().all()
    assert model.pager.cache.elsewhere == {0, 1} and not caplog.messages


@pytest.mark.parametrize("method", ["all", "lora"])
def test_training_through_a_server_equals_training_with_its_experts_frozen(tiny, fragile, method, caplog):
    reference, model = build(tiny, method), build(tiny, method, remote=[fragile.address])
    experts_in(reference)[1].requires_grad_(False)
    before, trainers = snapshot(model), [train(each, 2) for each in (reference, model)]
    assert_same_bits(snapshot(model), snapshot(reference))
    assert model.pager.cache.planner.plan.pools["gradients"].count == 8
    assert caplog.messages == ["warning: served experts do not train: those of 1 of the 2 layers"]
    fragile.kill()
    for trainer in trainers:
        trainer.train_step(micro_batches(2))
    assert_same_bits(after := snapshot(model), snapshot(reference))
    moved = {name for name in after if not torch.equal(after[name], before[name])}
    assert any("layers.0.self_attn" in name for name in moved) and any("0.mlp.experts" in name for name in moved)
    assert not any("1.mlp.experts" in name for name in moved)


def test_attention_adapters_get_the_resident_models_gradients(tiny, steady):
    model = build(tiny, "lora", remote=[steady.address])
    train(model, 1)  # so that no gradient is zero because B is
    resident = resident_copy(tiny, model, LORA.scale)
    for each in (model, resident):
        each(**token_batch()).loss.backward()
    expected = {name: p.grad for name, p in resident.named_parameters() if "self_attn" in name and "lora" in name}
    torch.testing.assert_close(paged_gradients(model), expected)


@pytest.mark.parametrize("kind", ["all", "lora", "int4"])
def test_runs_and_quantised_stores_can_be_served(tiny, steady, tmp_path, kind):
    source = tmp_path / "source"
    if kind == "int4":
        dense = save_stock(tmp_path / "dense", moe_intermediate_size=32)
        assert cli("build", dense, "--out", source, "--quant", kind, "--device", "cpu").status == 0
    else:
        train(build(tiny, kind), 2).save(source)
    with pytest.raises(PagemoeError, match="does not hold this model's weights"):
        pagemoe.build_paged(source, "cpu", remote=[steady.address])
    with Server(source) as server:
        model = build(source, None, remote=[server.address])
        assert_same_bits(generated(model), generated(build(source, None)))
    assert model.pager.stats().bytes_read == 0


def test_a_packed_store_is_the_same_model_as_its_source(tiny, steady, tmp_path):
    words = "build", tiny, "--out", tmp_path / "store", "--device", "cpu", "--remote", steady.address, "--json"
    assert cli(*words).json["slots"] == 6
    assert_same_bits(logits_of(build(tmp_path / "store", remote=[steady.address])), logits_of(build(tiny)))


def test_another_activation_with_biases_and_bf16_is_exact(tmp_path):
    folder = save_stock(tmp_path, "gpt_oss", dtype=torch.bfloat16)
    with Server(folder) as server:
        models = build(folder, remote=[server.address]), build(folder)
        assert_same_bits(*map(generated, models))
        for model in models:
            model(**token_batch()).loss.backward()
    assert_same_bits(*(model.get_input_embeddings().weight.grad for model in models))
    assert models[0].pager.stats().bytes_read == 0


def test_the_commands_take_remote(tiny, steady, fragile, tmp_path):
    data, remote = text_file(tmp_path), ("--remote", fragile.address, "--remote", steady.address)
    generate = "generate", tiny, "--prompt", "Hi", "--raw", "--temperature", 0, "--max-new-tokens", 8
    for words, key in ((generate, "token_ids"), (("eval", tiny, "--data", data, "--seq-len", 8), "loss")):
        here, there = (cli(*words, "--device", "cpu", "--json", *more).json for more in ((), remote))
        assert there[key] == here[key] and there["bytes_read"] == 0 < here["bytes_read"]
    words = train_words(tiny, data, tmp_path / "run", "--trainable", "lora", *remote)
    assert cli(*words).json["step"] == 4
    assert cli(*words, "--resume", "--steps", 6).json["step"] == 6
    trained = logits_of(build(tmp_path / "run", None, remote=[steady.address]))
    assert_same_bits(trained, logits_of(build(tmp_path / "run", None)))
    assert not torch.equal(trained, logits_of(build(tiny, None)))
    assert "HOST:PORT" in cli(*generate, "--remote", "nowhere").refusal
