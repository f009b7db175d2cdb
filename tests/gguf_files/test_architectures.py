import pytest
import torch
from gguf_support import FAMILIES, fuse_tensors, write_gguf

import pagemoe
from pagemoe.experts.module import experts_in
from pagemoe.models.quantised_trunk import QuantisedWeight
from support import assert_same_bits, assert_within, load_stock, token_batch

pytestmark = pytest.mark.usefixtures("no_kernels")


def logits(model):
    with torch.no_grad():
        return model(token_batch(length=12)["input_ids"]).logits


def assert_gives_stock_logits(path, stock, **options):
    model = pagemoe.build_paged(path, "cpu", dtype="float32", **options)
    assert_within(logits(model), logits(stock), 1e-4)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantised_file_gives_the_stock_logits_and_stays_quantised(ggufs, family):
    path, stock = ggufs(family)
    model = assert_gives_stock_logits(path, stock, resident=2)
    assert type(model).__name__ == type(stock).__name__
    assert all(all(module.local.maths.formats) and module.local.maths.quantised for module in experts_in(model))
    dense = [name for name, parameter in model.named_parameters() if parameter.numel() > 8 * 256 * 2]
    assert all("kv_b_proj" in name for name in dense)
    assert isinstance(model.get_input_embeddings(), QuantisedWeight)
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert abs(model.pager.cache.planner.trunk.nbytes - held) < 1024


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_5_moe_text", "gpt_oss", "gemma4_text", "deepseek_v3"])
def test_an_export_holds_the_dequantised_weights_under_the_stock_names(ggufs, family, tmp_path):
    path, stock = ggufs(family)
    with pytest.warns(UserWarning, match="dequantised"):
        pagemoe.build_paged(path, "cpu", dtype="float32").save_pretrained(tmp_path / "out")
    exported = load_stock(tmp_path / "out")
    assert_within(exported.state_dict(), stock.state_dict(), 1e-6)
    assert_within(logits(exported), logits(stock), 1e-4)


@pytest.mark.parametrize(
    ("family", "kind", "dtype"),
    [
        ("gpt_oss", "F16", torch.float16),
        ("mixtral", "BF16", torch.bfloat16),
        ("qwen3_5_moe_text", "F32", torch.float32),
    ],
)
def test_a_dense_file_keeps_its_dtype_and_trains_every_weight(tmp_path, family, kind, dtype):
    path, stock = write_gguf(tmp_path / "model.gguf", family, lambda *_: kind)
    assert pagemoe.build_paged(path, "cpu").dtype == dtype
    model = assert_gives_stock_logits(path, stock).train()
    for each in (model, stock):
        each(**token_batch()).loss.backward()
    experts = dict(stock.model.layers[1].mlp.experts.named_parameters())
    assert_within(model.pager.grad(1, 3), {name: parameter.grad[3] for name, parameter in experts.items()}, 1e-5)
    assert_within(model.model.embed_tokens.weight.grad, stock.model.embed_tokens.weight.grad, 1e-4)


def test_grid_types_and_dense_projections_mix_with_the_others(tmp_path):
    kinds = {"0.ffn_gate": "IQ3_S", "0.ffn_up": "IQ2_XS", "0.ffn_down": "F16", "1.ffn_up": "BF16", "attn_q": "IQ1_S"}
    assert_gives_stock_logits(
        *write_gguf(
            tmp_path / "model.gguf", types=lambda name, _: next((v for k, v in kinds.items() if k in name), "Q8_0")
        )
    )


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_5_moe_text", "gpt_oss"])
def test_fused_tensors_load_as_the_separate_ones_do(tmp_path, family):
    assert_gives_stock_logits(*write_gguf(tmp_path / "model.gguf", family, lambda *_: "Q5_0", edit=fuse_tensors))


def test_prediction_layers_and_a_vision_tower_are_left_out(tmp_path):
    def add(metadata, tensors):
        metadata |= {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}
        for name in ("blk.2.nextn.enorm.weight", "blk.2.attn_norm.weight", "v.post_ln.weight"):
            tensors[name] = tensors["output_norm.weight"]

    assert_gives_stock_logits(*write_gguf(tmp_path / "model.gguf", "glm4_moe", edit=add))


def test_any_part_of_a_split_file_opens_it_and_so_does_a_blob_with_no_extension(ggufs, tmp_path):
    first, _ = write_gguf(tmp_path / "model.gguf", split_max_tensors=10, small_first_shard=True)
    (blob := tmp_path / "sha256-0123").write_bytes(ggufs()[0].read_bytes())
    expected = logits(pagemoe.build_paged(ggufs()[0], "cpu"))
    assert first.name == "model-00001-of-00004.gguf"
    for source in (first, tmp_path / "model-00003-of-00004.gguf", blob):
        assert_same_bits(logits(pagemoe.build_paged(source, "cpu", resident=2)), expected)
