"""LoRA over quantised experts, its exports, and the training that is refused."""

import json
import shutil

import pytest
import torch
from quant_support import dequantised_stock, edit_json, edited, load_dequantised, packed
from training_support import LORA, build, cli, logits_of, text_file, train, train_words

import pagemoe
from pagemoe.pager.errors import PagemoeError
from support import assert_same_bits, assert_within, load_stock, paged_gradients, token_batch

FORMS = ["int8", "int4", "fp8", "mxfp4"]


def reference_for(models, name):
    published = name in ("fp8", "mxfp4")
    return load_dequantised(models(name)) if published else dequantised_stock(models(name), models("dense"))


def adapters_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items() if "lora_" in name}


def merged(stock, adapters):
    """The stock model's adapted weights with `adapters` folded in, by name. Gradients reach the adapters."""
    found = {}
    for key in (key for key in adapters if key.endswith("lora_A")):
        update = LORA.scale * adapters[key[:-1] + "B"] @ adapters[key]
        name = key.replace(".lora_A", ".weight").removesuffix("_lora_A")
        transposed = getattr(stock.get_submodule(name.rpartition(".")[0]), "is_transposed", False)
        found[name] = stock.get_parameter(name).detach() + (update.mT if transposed else update)
    return found


def assert_holds(folder, stock, adapters):
    assert all(tensor.any() for tensor in adapters.values())
    assert_within(load_stock(folder).state_dict(), stock.state_dict() | merged(stock, adapters), 1e-6)


def saved_run(source, run):
    trainer = train(build(source, "lora", resident=3), 2)
    trainer.save(run)
    return adapters_of(trainer.model)


@pytest.mark.parametrize("name", FORMS)
def test_lora_gradients_match_a_resident_dequantised_model_at_each_step(models, name):
    model, stock = build(models(name), "lora", resident=3).train(), reference_for(models, name).train()
    optimizer = pagemoe.PagedAdamW(model, lr=0.01)
    for step in range(3):
        batch = token_batch(step, *((1, 3) if step == 2 else (2, 9)))  # the last has few rows for each expert
        adapters = {key: tensor.requires_grad_() for key, tensor in adapters_of(model).items()}
        expected = torch.func.functional_call(stock, merged(stock, adapters), kwargs=batch).loss
        loss = model(**batch).loss
        (loss + expected).backward()
        assert_within(loss, expected, 1e-5)
        assert_within(paged_gradients(model), {key: tensor.grad for key, tensor in adapters.items()}, 1e-5)
        optimizer.step()
        optimizer.zero_grad()
    assert all(tensor.grad.abs().max() > 1e-3 for tensor in adapters.values())
    assert not model.pager.cache.weights.versions


@pytest.mark.parametrize("name", FORMS)
def test_trained_adapters_have_the_same_bits_for_every_resident(models, name):
    runs = (train(build(models(name), "lora", resident=resident, dtype="bfloat16"), 2) for resident in (1, "100%"))
    assert_same_bits(*(adapters_of(trainer.model) for trainer in runs))


def test_export_merges_into_the_original_while_it_lasts_and_says_which(models, tmp_path):
    def export(name):
        done = cli("export", tmp_path / "run", "--out", tmp_path / name, "--json")
        return done.json["base_weights"], done.err

    source = shutil.copytree(models("dense"), tmp_path / "source")
    store = packed(packed(source, tmp_path / "plain"), tmp_path / "store", "--quant", "int4")
    adapters = saved_run(store, tmp_path / "run")
    kind, said = export("first")
    assert kind == "original" and f"the original weights from {source}" in said
    assert_holds(tmp_path / "first", load_stock(models("dense")), adapters)
    shutil.rmtree(source)
    edited(models("dense"), source, lambda tensors: tensors["model.norm.weight"].neg_())
    for name in ("changed", "gone"):
        kind, said = export(name)
        assert kind == "dequantised" and f"the dequantised weights, because the original at {source}" in said
        assert_holds(tmp_path / name, dequantised_stock(store, models("dense")), adapters)
        shutil.rmtree(source, ignore_errors=True)


def test_a_store_finds_an_original_that_moved_with_it(models, tmp_path):
    store = shutil.copytree(models("int8"), tmp_path / "int8")
    source, record = shutil.copytree(models("dense"), tmp_path / "dense"), store / "pagemoe-store.json"
    edit_json(record, source=json.loads(record.read_text())["source"] | {"path": str(tmp_path / "before")})
    assert f"the original weights from {source}" in cli("export", store, "--out", tmp_path / "out").err


@pytest.mark.parametrize("name", ["fp8", "mxfp4"])
def test_a_published_checkpoints_adapters_merge_into_its_dequantised_weights(models, tmp_path, name):
    model = train(build(models(name), "lora", resident=3), 2).model
    with pytest.warns(UserWarning, match="the export holds the dequantised weights$"):
        model.save_pretrained(tmp_path / "out")
    assert_holds(tmp_path / "out", load_dequantised(models(name)), adapters_of(model))
    assert_within(logits_of(load_stock(tmp_path / "out")), logits_of(model), 2e-5)


def test_experts_that_were_replaced_are_not_exported_from_the_original(models, tmp_path):
    model, key = build(models("int8"), None), "model.layers.0.mlp.experts.down_proj_scales"
    model.load_state_dict({key: -model.state_dict()[key]}, strict=False)
    with pytest.warns(UserWarning, match="changed after loading"):
        model.save_pretrained(tmp_path / "out")
    assert_within(logits_of(load_stock(tmp_path / "out")), logits_of(model), 1e-5)


def test_the_command_trains_resumes_and_gives_peft_an_adapter_for_the_original(models, tmp_path):
    peft = pytest.importorskip("peft")
    run, flags = tmp_path / "run", ("--trainable", "lora", "--lora-rank", LORA.rank, "--lora-alpha", LORA.alpha)
    words = train_words(models("int4"), text_file(tmp_path), run, *flags)
    assert cli(*words, "--steps", 1).json and cli(*words, "--steps", 2, "--resume").json["step"] == 2
    assert cli("verify", run, "--json").json["ok"]
    assert cli("export", run, "--out", tmp_path / "adapter", "--adapter", "--json").json["base_weights"] is None
    base = json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    assert base == str(models("dense"))
    adapted = peft.PeftModel.from_pretrained(reference_for(models, "int4"), tmp_path / "adapter")
    assert_within(logits_of(adapted), logits_of(pagemoe.build_paged(run, "cpu")), 1e-5)


@pytest.mark.parametrize("name", FORMS)
def test_default_loading_works_and_full_training_is_refused_as_it_starts(models, tmp_path, name):
    model, reason = pagemoe.build_paged(models(name), "cpu"), f"quantised to {name}, which is too coarse"
    before = logits_of(model)
    assert model.generate(torch.tensor([[1, 2]]), max_new_tokens=2, min_new_tokens=2).shape == (1, 4)
    for start in (
        lambda: pagemoe.PagedAdamW(model, lr=0.1),
        lambda: pagemoe.PagedAdafactor(model, lr=0.1),
        lambda: train(model, 1),
        lambda: model.train()(**token_batch()).loss.backward(),
    ):
        with pytest.raises(PagemoeError, match=reason):
            start()
    assert_same_bits(logits_of(model), before)
    for method in ("all", "experts"):
        words = train_words(models(name), text_file(tmp_path), tmp_path / "run", "--trainable", method)
        assert reason in cli(*words).refusal
    assert not (tmp_path / "run").exists()


def test_an_int8_trunk_scores_text_and_trains_only_adapters(models, tmp_path):
    store, data = models("int8-trunk"), text_file(tmp_path)
    expected = dequantised_stock(store, models("dense"))(**token_batch()).loss
    assert_within(pagemoe.build_paged(store, "cpu")(**token_batch()).loss, expected, 1e-5)
    assert cli("eval", store, "--data", data, "--seq-len", 64, "--json").json["tokens"] > 0
    assert "--trainable lora" in cli(*train_words(store, data, tmp_path / "run", "--trainable", "all")).refusal
    assert list(tmp_path.iterdir()) == [data]
    assert cli(*train_words(store, data, tmp_path / "run", "--trainable", "lora"), "--json").json["loss"] > 0
    assert cli("export", tmp_path / "run", "--out", tmp_path / "out", "--json").json["base_weights"] == "original"
    merged, dense = (load_stock(folder).state_dict() for folder in (tmp_path / "out", models("dense")))
    change = merged[key := "model.layers.0.self_attn.q_proj.weight"] - dense[key]
    update = pagemoe.build_paged(tmp_path / "run", "cpu").get_submodule(key.removesuffix(".weight")).update()
    assert update.any() and torch.equal(merged["lm_head.weight"], dense["lm_head.weight"])
    assert_within(change, update, 1e-6)
