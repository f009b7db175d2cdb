"""How closely quantising keeps a matrix, and that paging quantised experts changes no bit."""

import pytest
import torch
from kernel_cases import CASES, case, exact_weights
from quant_support import calls_to, decode, prefill_and_decode

import pagemoe
from pagemoe.experts.executors.token import TokenExecutor
from pagemoe.kernels.matrix import Matrix
from pagemoe.quant.formats import Int4, Int8
from support import assert_same_bits, assert_within, poison_free_slots

FORMS = ["packed", "int8", "int4", "int8-trunk", "fp8", "mxfp4"]


def weights():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(64, 256, generator=generator) * torch.logspace(-6, 3, 64)[:, None]


@pytest.mark.parametrize("name", CASES)
def test_torch_dequantises_the_documented_layout(name):
    matrix = case(name)
    assert_same_bits(matrix.format.dequantise(matrix.data, matrix.scales), exact_weights(matrix).float())


def test_int8_is_within_half_a_step_of_its_rows_range():
    error = (decode("int8", *Int8().quantise(weights())) - weights()).abs()
    assert (error <= 0.5001 * weights().abs().amax(1, keepdim=True) / 127).all()


def test_int4_beats_rounding_within_each_groups_range():
    groups = weights().double().view(64, -1, 32)
    low = groups.amin(2, keepdim=True)
    size = (groups.amax(2, keepdim=True) - low) / 15
    plain = (((groups - low) / size).round() * size + low - groups).square().sum((1, 2))
    ratios = (decode("int4", *Int4().quantise(weights())) - weights()).square().sum(1) / plain
    assert ratios.max() < 1 and ratios.mean() < 0.92


def test_int4_does_not_shrink_the_weights():
    shares = (decode("int4", *Int4().quantise(weights())) * weights()).sum(1) / weights().square().sum(1)
    assert abs(shares.mean() - 1) < 1e-3


@pytest.mark.parametrize("format", [Int8(), Int4()], ids=["int8", "int4"])
def test_rows_of_one_value_survive(format):
    rows = torch.tensor([[0.0], [-1.5], [2.0**-100]]).expand(3, 64)
    torch.testing.assert_close(decode(format.name, *format.quantise(rows)).float(), rows, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", FORMS)
def test_prefill_and_decoding_give_the_same_bits_for_every_resident(models, name, dtype):
    with calls_to(TokenExecutor, "finish") as fused, calls_to(Matrix, "descriptor") as described:
        expected = prefill_and_decode(pagemoe.build_paged(models(name), "cpu", resident="100%", dtype=dtype))
    assert described and (fused or name == "mxfp4")  # gpt-oss has an activation of its own
    assert expected.isfinite().all()
    for resident, prefetch in ((1, True), (3, False), (5, True)):
        model = pagemoe.build_paged(models(name), "cpu", resident=resident, dtype=dtype)
        model.pager.cache.prefetch = prefetch
        poison_free_slots(model.pager)
        assert_same_bits(prefill_and_decode(model), expected)
    assert_same_bits(prefill_and_decode(model), expected)  # from a warm cache


@pytest.mark.parametrize("name", ["int4", "fp8", "mxfp4"])
def test_rectangle_dispatch_agrees(models, name):
    both = (pagemoe.build_paged(models(name), "cpu", resident=3, dispatch=d) for d in ("rectangle", "grouped"))
    assert_within(*map(prefill_and_decode, both), 1e-5)


@pytest.mark.parametrize("name", ["int4", "int8-trunk", "fp8", "mxfp4"])
def test_changing_the_dtype_leaves_quantised_tensors_alone(models, name):
    model = pagemoe.build_paged(models(name), "cpu", resident=3)
    prefill_and_decode(model)
    before, after = model.state_dict(), model.bfloat16().state_dict()
    kept = [key for key in before if key.endswith(("_proj", "_scales", "_int8", "_bits"))]
    assert_same_bits(*([state[key].view(torch.uint8) for key in kept] for state in (after, before)))
    expected = prefill_and_decode(pagemoe.build_paged(models(name), "cpu"))
    assert (prefill_and_decode(model).float() - expected).abs().median() < 0.02
