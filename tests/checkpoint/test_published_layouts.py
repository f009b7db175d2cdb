"""Published checkpoints load as they are, and an export is the same checkpoint with other weights."""

import shutil

import pytest
import torch
import transformers
from published_support import (
    VISION_MODELS,
    config_of,
    edit_config,
    edit_tensors,
    load_published,
    save_vision_model,
    tensors_of,
)
from quant_support import dequantised_stock
from training_support import build, cli, logits_of, train

from support import assert_same_bits, assert_within, load_stock, save_stock, snapshot

REMOTE_CODE = {"AutoConfig": "configuration_x.XConfig", "AutoModelForCausalLM": "modeling_x.XForCausalLM"}


def is_extra(key):
    return not key.startswith(("model.language_model.", "lm_head."))


@pytest.fixture(scope="module", params=VISION_MODELS)
def seeing(request, tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture
def predicting(tmp_path):
    """GLM, with a layer for multi-token prediction at a depth that transformers does not know."""
    folder = save_stock(tmp_path / "source", "glm4_moe")
    last = {key: tensor for key, tensor in tensors_of(folder).items() if ".layers.2." in key}
    extra = {key.replace(".layers.2.", ".layers.3."): tensor + 1 for key, tensor in last.items()}
    edit_tensors(folder, extra | {"model.layers.3.eh_proj.weight": torch.ones(32, 64)})
    edit_config(folder, num_nextn_predict_layers=1)
    return folder


def test_a_vision_language_model_loads_as_a_text_model(seeing):
    model, stock, prompt = build(seeing, resident=3), load_published(seeing), torch.arange(3, 9)[None]
    assert not [name for name in snapshot(model) if "vis" in name]
    assert_within(logits_of(model), logits_of(stock), 1e-5)
    options = {"max_new_tokens": 4, "do_sample": False}
    assert_same_bits(model.generate(prompt, **options), stock.generate(prompt, **options))


def test_a_tower_that_was_not_loaded_says_so(tmp_path):
    model = build(save_vision_model(tmp_path, "qwen3_vl_moe"))
    with pytest.raises(ValueError, match="takes no images"):
        model(torch.tensor([[1]]), pixel_values=torch.ones(4, 24), image_grid_thw=torch.tensor([[1, 2, 2]]))


def test_exports_keep_the_class_the_names_and_the_towers_and_adapters_load_on_that_class(seeing, tmp_path):
    peft = pytest.importorskip("peft")
    trainer = train(build(seeing, "lora"), 2, lr=0.03)
    trainer.save(tmp_path / "run")
    expected, before = logits_of(trainer.model), tensors_of(seeing)
    assert (expected - logits_of(load_published(seeing))).abs().max() > 0.05
    assert cli("export", tmp_path / "run", "--out", tmp_path / "merged", "--json").json
    after = tensors_of(tmp_path / "merged")
    assert config_of(tmp_path / "merged") == config_of(seeing) and after.keys() == before.keys()
    assert_same_bits(*({key: t for key, t in each.items() if is_extra(key)} for each in (after, before)))
    assert_within(logits_of(load_published(tmp_path / "merged")), expected, 1e-5)
    assert cli("export", tmp_path / "run", "--out", tmp_path / "adapter", "--adapter", "--json").json
    assert all("language_model." in key for key in tensors_of(tmp_path / "adapter"))
    adapted = peft.PeftModel.from_pretrained(load_published(seeing), tmp_path / "adapter")
    assert_within(logits_of(adapted), expected, 1e-5)


def test_a_store_keeps_what_an_export_needs_of_a_source_that_is_gone(tmp_path):
    source = save_vision_model(tmp_path / "source", "qwen3_5_moe")
    before, config = tensors_of(source), config_of(source)
    assert cli("build", source, "--out", tmp_path / "store", "--json").json
    shutil.rmtree(source)
    assert cli("export", tmp_path / "store", "--out", tmp_path / "out", "--json").json
    after = tensors_of(tmp_path / "out")
    assert_same_bits(*({key: t for key, t in each.items() if ".experts." not in key} for each in (after, before)))
    assert config_of(tmp_path / "out") == config
    assert_within(logits_of(load_published(tmp_path / "out")), logits_of(build(tmp_path / "store")), 1e-5)


def test_a_prediction_layer_is_left_out_of_the_model_and_kept_in_an_export(predicting, tmp_path):
    model = build(predicting)
    assert_within(logits_of(model), logits_of(load_stock(predicting)), 1e-5)
    model.save_pretrained(tmp_path / "out")
    assert_same_bits(tensors_of(tmp_path / "out"), tensors_of(predicting))
    assert config_of(tmp_path / "out") == config_of(predicting)
    edit_config(predicting, num_nextn_predict_layers=0)
    with pytest.raises(ValueError, match=r"unknown tensor model\.layers\.3"):
        build(predicting)


@pytest.mark.parametrize("fused", [False, True])
def test_an_untrained_export_has_the_sources_tensors_each_in_its_own_type(tmp_path, fused):
    source = save_stock(tmp_path / "source", "deepseek_v3", dtype=torch.bfloat16, fused=fused)
    edit_tensors(source, {"model.norm.weight": torch.rand(32)})
    build(source).save_pretrained(tmp_path / "out")
    assert_same_bits(tensors_of(tmp_path / "out"), tensors_of(source))
    build(source, dtype="float32").save_pretrained(tmp_path / "wide")
    assert_same_bits(tensors_of(tmp_path / "wide"), {key: t.float() for key, t in tensors_of(source).items()})


def test_a_config_without_a_dtype_takes_that_of_most_weights(tmp_path):
    edit_tensors(save_stock(tmp_path, dtype=torch.bfloat16), {"model.norm.weight": torch.rand(32)})
    edit_config(tmp_path, dtype=None)
    assert build(tmp_path).dtype == torch.bfloat16


def test_kimi_loads_as_deepseek_and_its_export_names_code_only_if_it_holds_it(tmp_path):
    source = save_stock(tmp_path / "source", "deepseek_v3")
    expected = logits_of(load_stock(source))
    edit_config(source, model_type="kimi_k2", auto_map=REMOTE_CODE)
    assert_within(logits_of(build(source)), expected, 1e-5)
    build(source).save_pretrained(tmp_path / "bare")
    assert "auto_map" not in config_of(tmp_path / "bare")
    assert_within(logits_of(load_stock(tmp_path / "bare")), expected, 1e-5)
    code = {"configuration_x.py": "", "modeling_x.py": "from .layers import Layer\n", "layers.py": "", "train.py": ""}
    for name, text in code.items():
        (source / name).write_text(text)
    build(source).save_pretrained(tmp_path / "coded")
    assert config_of(tmp_path / "coded") == config_of(source)
    assert {path.name for path in (tmp_path / "coded").glob("*.py")} == code.keys() - {"train.py"}


def test_an_export_copies_only_the_models_files_and_the_settings_that_the_user_changed(tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "source")
    for name in ("preprocessor_config.json", "training_config.json", "ds_config.json", "reward.model"):
        (source / name).write_text("{}")
    model = build(source)
    model.config.max_position_embeddings = 999
    model.save_pretrained(tmp_path / "out")
    names = {path.name for path in tiny.iterdir()} | {"preprocessor_config.json"}
    assert {path.name for path in (tmp_path / "out").iterdir()} == names
    assert config_of(tmp_path / "out") == config_of(tiny) | {"max_position_embeddings": 999}


@pytest.mark.parametrize("differs", [False, True])
def test_a_head_that_is_stored_though_the_config_ties_it(tmp_path, differs):
    source = save_stock(tmp_path / "source", "granitemoe")
    embedding = tensors_of(source)["model.embed_tokens.weight"]
    edit_tensors(source, {"lm_head.weight": embedding.roll(int(differs), 0)})
    expected = logits_of(load_stock(source))
    assert_within(logits_of(build(source)), expected, 1e-5)
    assert cli("build", source, "--out", tmp_path / "store", "--int8-trunk", "--json").json
    assert cli("verify", tmp_path / "store", "--json").json["ok"]
    assert_within(
        logits_of(build(tmp_path / "store", None)), logits_of(dequantised_stock(tmp_path / "store", source)), 1e-5
    )
    model = train(build(source)).model
    model.save_pretrained(tmp_path / "out")
    after = tensors_of(tmp_path / "out")
    assert torch.equal(after["lm_head.weight"], after["model.embed_tokens.weight"]) != differs
    assert_within(logits_of(load_stock(tmp_path / "out")), logits_of(model), 1e-5)


def test_a_run_that_holds_a_copy_of_a_tower_opens(tmp_path):
    model = build(save_vision_model(tmp_path / "source", "gemma4"))
    stock = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "source")
    model.model.embed_vision = stock.model.embed_vision
    train(model, 1).save(tmp_path / "run")
    assert_same_bits(logits_of(build(tmp_path / "run")), logits_of(model))
