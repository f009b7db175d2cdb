import pytest
import torch
import transformers

import pagemoe
from pagemoe.checkpoint import internals
from pagemoe.models import creation
from pagemoe.pager.errors import PagemoeError
from support import folder_bytes, load_stock

SMALL = {"num_hidden_layers": 1, "hidden_size": 16, "num_experts": 4, "moe_intermediate_size": 8}


@pytest.mark.parametrize(("preset", "parameters"), [("granite-1b", 1_334_628_352), ("qwen3-30b", 30_532_122_624)])
def test_presets_have_the_published_number_of_parameters(preset, parameters):
    skeleton = internals.build_skeleton(creation.choose_config(preset, None, {}), torch.bfloat16)
    assert skeleton.num_parameters() == parameters


def test_the_seed_alone_decides_the_bytes_and_the_callers_generator_is_left_alone(tmp_path):
    state = torch.get_rng_state()
    first = pagemoe.create(tmp_path / "first", overrides=SMALL)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1234)
    assert folder_bytes(pagemoe.create(tmp_path / "again", overrides=SMALL)) == folder_bytes(first)
    ours, other = load_stock(first), load_stock(pagemoe.create(tmp_path / "other", overrides=SMALL, seed=1))
    assert not any(torch.equal(a, b) for a, b in zip(ours.parameters(), other.parameters(), strict=True) if a.dim() > 1)
    experts = ours.model.layers[0].mlp.experts.down_proj
    assert experts.shape == (4, 16, 8)
    assert len(experts.unique(dim=0)) == 4
    assert experts.std().item() == pytest.approx(0.02, rel=0.2)


def test_the_tokenizer_gives_each_byte_its_own_value(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(pagemoe.create(tmp_path, overrides=SMALL))
    text = "".join(map(chr, range(300))) + " a , b\r\n😀 e\u0301"
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    assert tokenizer.eos_token_id == 256


def test_a_config_file_replaces_the_preset(tmp_path):
    first = pagemoe.create(tmp_path / "first", overrides=SMALL)
    second = pagemoe.create(tmp_path / "second", config=first / "config.json", overrides={"num_hidden_layers": 2})
    config = load_stock(second).config
    assert (config.hidden_size, config.num_hidden_layers) == (16, 2)


def test_an_existing_folder_is_refused_and_kept(tmp_path):
    (tmp_path / "notes").write_text("mine")
    before = folder_bytes(tmp_path)
    for target in (tmp_path, tmp_path / "notes"):
        with pytest.raises(PagemoeError, match="already exists"):
            pagemoe.create(target, overrides=SMALL)
    assert folder_bytes(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "huge"}, "preset must be"),
        ({"overrides": {"hiden_size": 8}}, "no field 'hiden_size'"),
        ({"overrides": {"num_hidden_layers": 0}}, "num_hidden_layers must be"),
        ({"config": {"model_type": "llama", "num_hidden_layers": 1}}, "llama has no experts"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(tmp_path, options, message):
    with pytest.raises(PagemoeError, match=message):
        pagemoe.create(tmp_path / "model", **options)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_refused_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("pagemoe.checkpoint.writing.free_disk", lambda _: 100)
    with pytest.raises(PagemoeError, match="only 100 B is free"):
        pagemoe.create(tmp_path / "model", overrides=SMALL)
    assert not list(tmp_path.iterdir())
