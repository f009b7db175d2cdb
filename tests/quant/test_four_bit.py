"""compressed-tensors, GPTQ, AWQ and NVFP4, read in place, against stock transformers and their own libraries."""

from unittest import mock

import pytest
import torch
from four_bit_support import AWQ, GPTQ, MODELOPT, SCHEMES, compressed_settings, gptq, quantise
from published_support import edit_tensors, load_published, save_vision_model, tensors_of
from quant_support import prefill_and_decode
from training_support import build, cli, logits_of, train

from pagemoe.kernels.matrix import Matrix
from pagemoe.quant.grouped import GroupedInt, Nvfp4
from support import assert_same_bits, assert_within, load_stock, snapshot

EXPERT = "model.layers.1.mlp.experts.2.up_proj."


def assert_matches(published, dense):
    model = build(published, None, resident=3)
    assert_within(logits_of(model), logits_of(load_stock(dense)), 5e-5)
    return model


@pytest.fixture
def without_kernels():
    """Compiling them for every scheme would take minutes. They have a test of their own."""
    with mock.patch.object(Matrix, "suits_kernels", False):
        yield


@pytest.mark.parametrize("name", SCHEMES)
def test_logits_and_exports_are_those_of_the_dequantised_weights(models, tmp_path, name, without_kernels):
    writer, settings, format = SCHEMES[name]
    published, dense = quantise(models("dense"), tmp_path, writer, settings)
    model = assert_matches(published, dense)
    assert {each and each.name for each in model.pager.layers[0].maths.formats or [None]} == {format}
    with pytest.warns(UserWarning, match="dequantised"):
        model.save_pretrained(tmp_path / "out")
    torch.testing.assert_close(tensors_of(tmp_path / "out"), tensors_of(dense), rtol=3e-7, atol=0)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {path.name for path in dense.iterdir()}


@pytest.mark.parametrize(
    "format",
    [GroupedInt((1, 128), has_zeros=True), GroupedInt((1, 32), 8, torch.bfloat16), Nvfp4()],
    ids=lambda format: format.name,
)
def test_the_kernels_give_the_dequantisers_weights(format):
    generator = torch.Generator().manual_seed(0)
    matrix = Matrix.of(format, format.sample(200, 352, generator))
    weights = format.dequantise(*matrix.tensors)
    kinds = (2, torch.float32), (2, torch.bfloat16), (37, torch.bfloat16)
    inputs = [torch.randn(rows, 352, generator=generator).to(dtype) for rows, dtype in kinds]
    for x in inputs:  # each kernel's first use checks it against the dequantiser
        matrix.apply(x)
    with mock.patch.object(type(format), "dequantise", side_effect=AssertionError("no kernel was used")):
        assert_same_bits(matrix.dense(torch.float32), weights)
        for x in inputs:
            expected, size = x.double() @ weights.double().T, x.double().abs() @ weights.double().abs().T
            allowed = expected.abs() * torch.finfo(x.dtype).eps + size * (1e-6 if x.dtype == torch.float32 else 2**-13)
            assert ((matrix.apply(x) - expected).abs() <= allowed).all()


def test_gptq_decodes_with_its_trunk_quantised_and_trains_adapters(models, tmp_path):
    published, dense = quantise(models("dense"), tmp_path, gptq, GPTQ)
    model = build(published, "lora", resident=3)
    assert model.model.layers[0].self_attn.q_proj.matrix.format.name == "int4-g128"
    assert_within(prefill_and_decode(model), prefill_and_decode(load_stock(dense)), 5e-5)
    found, expected = (snapshot(train(each, 2).model) for each in (model, build(dense, "lora")))
    assert_within(*({key: t for key, t in each.items() if "lora" in key} for each in (found, expected)), 1e-4)
    assert cli("verify", published, "--json").json["ok"]


def test_an_expert_that_the_quantiser_skipped_makes_its_projection_dense(models, tmp_path, without_kernels):
    which = r"experts\.(?!2\.up)\d\.\w+_proj\.weight$"
    model = assert_matches(*quantise(models("dense"), tmp_path, *SCHEMES["awq"][:2], which))
    assert [format and format.name for format in model.pager.layers[0].maths.formats] == [None, "int4-g64"]


def test_experts_that_a_quantiser_took_apart_load_and_are_exported_fused(tmp_path):
    source = save_vision_model(tmp_path / "source", "gemma4")
    fused, apart = tensors_of(source), {}
    for key in (key for key in fused if ".experts." in key):
        owner, _, leaf = key.rpartition(".")
        names = ("gate", "up") if leaf == "gate_up_proj" else ("down",)
        for expert, matrix in enumerate(fused[key]):
            parts = zip(names, matrix.chunk(len(names)), strict=True)
            apart |= {key: None} | {f"{owner}.{expert}.{name}_proj.weight": part.clone() for name, part in parts}
    expected = logits_of(load_published(source))
    edit_tensors(source, apart)
    assert_within(logits_of(model := build(source)), expected, 1e-5)
    model.save_pretrained(tmp_path / "out")
    assert_same_bits(tensors_of(tmp_path / "out"), fused)


@pytest.mark.parametrize(
    ("name", "key", "change"),
    [
        ("gptq", "qzeros", None),
        ("gptq", "scales", lambda scales: scales[:1]),
        ("gptq", "g_idx", lambda groups: groups.flip(0)),
        ("gptq", "bias", lambda bias: bias + 1),
        ("gptq desc_act", "g_idx", lambda groups: groups + 1),
        ("asymmetric", "weight_scale", lambda scales: scales[:, :1]),
        ("asymmetric", "weight_zero_point", lambda zeros: zeros.float()),
        ("modelopt", "weight_scale_2", None),
    ],
)
def test_a_faulty_tensor_is_named(models, tmp_path, name, key, change, without_kernels):
    published, _ = quantise(models("dense"), tmp_path, *SCHEMES[name][:2])
    edit_tensors(published, {EXPERT + key: change and change(tensors_of(published)[EXPERT + key])})
    with pytest.raises(ValueError, match=EXPERT + key):
        logits_of(build(published, None))


def test_a_scheme_in_a_file_of_its_own_is_loaded_or_refused_before_downloading(mock_hub, models, tmp_path):
    refused = {**MODELOPT, "quantization": {"quant_algo": "INT4_AWQ"}}
    mock_hub.publish("someone/awq", quantise(models("dense"), tmp_path / "a", SCHEMES["modelopt"][0], refused)[0])
    assert "modelopt INT4_AWQ" in cli("build", "someone/awq").err and not mock_hub.shards_downloaded
    mock_hub.publish("someone/fp4", quantise(models("dense"), tmp_path / "b", *SCHEMES["modelopt"][:2])[0])
    assert build("someone/fp4", None).pager.layers[0].maths.quantised.name == "nvfp4"


# Each library writes the tensors, and says what they stand for. None of them is a dependency.


@pytest.mark.parametrize(
    "preset", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16"]
)
def test_compressed_tensors_agrees(models, tmp_path, preset, without_kernels):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import initialize_module_for_quantization, preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["Linear"])

    def writer(shape):
        linear = torch.nn.Linear(*shape[::-1], bias=False).requires_grad_(False)
        initialize_module_for_quantization(linear, scheme)
        for name, parameter in linear.named_parameters():
            if name.endswith("scale"):  # powers of two, so that a library which works in bf16 rounds nothing
                least = 6 if "global" in name else 0 if preset == "NVFP4A16" else -8
                parameter.data = (2.0 ** torch.randint(least, least + 3, parameter.shape)).to(parameter.dtype)
            elif name == "weight_zero_point":
                zeros = torch.randint(-3, 3, parameter.shape) * (preset == "W4A16_ASYM")
                parameter.data = zeros.to(parameter.dtype)
        compress_module(linear)
        stored = {name: tensor.clone() for name, tensor in linear.state_dict().items()}
        decompress_module(linear)
        assert linear.weight.abs().max() > 0
        return stored, linear.weight.float()

    writer((256, 256))
    layout = getattr(scheme.format, "value", scheme.format)
    assert_matches(
        *quantise(
            models("dense"), tmp_path, writer, compressed_settings(layout, scheme.weights.model_dump(mode="json"))
        )
    )


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_auto_round_agrees(models, tmp_path, method, without_kernels):
    pytest.importorskip("auto_round")
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    def writer(shape):
        linear, grid = torch.nn.Linear(*shape[::-1], bias=False), (shape[0], shape[1] // 64)
        scales, zeros = ((1 + torch.rand(grid)) / 128).half().float(), torch.randint(4, 12, grid)
        if method == "awq":
            own = WQLinear_GEMM.from_linear(linear, 4, 64, scales=scales.T, zeros=zeros.T, device="cpu")
            return own.state_dict(), dequantize_gemm(own.qweight, own.qzeros, own.scales.float(), 4, 64).T
        own = QuantLinear(4, 64, *shape[::-1], bias=False)
        own.pack(linear, scales, zeros, device="cpu")
        stored, own.scales = dict(own.state_dict()), own.scales.float()
        return stored, own(torch.eye(shape[1])).T

    assert_matches(*quantise(models("dense"), tmp_path, writer, AWQ if method == "awq" else GPTQ | {"group_size": 64}))


def test_modelopt_agrees(models, tmp_path, without_kernels):
    tensor = pytest.importorskip("modelopt.torch.quantization.qtensor").NVFP4QTensor

    def writer(shape):
        own, scales, whole = tensor.quantize(0.03 * torch.randn(shape), 16)
        dense = own.dequantize(torch.float32, scale=scales, double_scale=whole, block_sizes={-1: 16})
        return {"weight": own._quantized_data, "weight_scale": scales, "weight_scale_2": whole}, dense

    assert_matches(*quantise(models("dense"), tmp_path, writer, MODELOPT))
