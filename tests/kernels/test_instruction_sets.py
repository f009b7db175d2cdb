"""The CPU kernels of machines other than this one: run where this CPU can, and otherwise compiled."""

import platform
from functools import cache, partial

import llvmlite.binding as llvm
import pytest
import torch
from kernel_cases import CASES, assert_attends, assert_product, assert_pulls, attention_inputs, case, exact_weights

from pagemoe.kernels.cpu import delta_rule, dots, flash, gate_gradient, low_rank, native, panels, pulls
from pagemoe.kernels.cpu.simd import Target, host
from pagemoe.kernels.matrix import KINDS, Matrix, cpu_kernels
from pagemoe.kernels.projection import Activation, Gating
from pagemoe.quant import codes
from pagemoe.quant.formats import Dense

ARM = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
# With no feature listed, the code is the portable form. That is what Arm runs too, but for its table lookup.
X86 = {"avx2": ("haswell", "+avx2,+fma,+f16c"), "portable": ("x86-64", "")}


@pytest.fixture(params=X86)
def other_x86(request, monkeypatch):
    if platform.machine().lower() not in ("x86_64", "amd64") or not host().has("avx2"):
        pytest.skip("this CPU lacks AVX2")
    target = Target(host().triple, *X86[request.param])
    monkeypatch.setattr(native, "host", lambda: target)
    monkeypatch.setattr("pagemoe.kernels.matrix.cpu_has_amx", lambda: False)
    monkeypatch.setattr("pagemoe.kernels.matrix.cpu_kernel_passes", lambda *_, **__: True)  # a failure must show
    for module in (dots, panels, pulls):
        monkeypatch.setattr(module, "kernels", module.kernels.__wrapped__)


@pytest.mark.parametrize("name", ["int8", "int4", "mxfp4", "fp8", "bfloat16"])
def test_products_are_right_on_lesser_cpus(other_x86, name):
    matrix, rounding = case(name), torch.finfo(torch.bfloat16).eps / 2
    x = torch.randn(11, matrix.shape[1], generator=torch.Generator().manual_seed(1)).bfloat16()
    rounds = name not in ("fp8", "bfloat16")
    assert_product(matrix.apply_to_few(x[:3]), x[:3], exact_weights(matrix), rounding, span=32 * rounds)
    assert_product(matrix.apply_to_many(x), x, exact_weights(matrix), rounding, span=256 * rounds)
    assert_pulls(name, 11)


def test_attention_is_right_on_lesser_cpus(other_x86, monkeypatch):
    monkeypatch.setattr("pagemoe.kernels.attention.cpu_has_amx", lambda: False)
    monkeypatch.setattr(flash, "kernels", cache(flash.kernels.__wrapped__))
    assert_attends(*attention_inputs(70, 70), None, torch.linspace(-3, 3, 12))


def test_fp16_converts_exactly_on_lesser_cpus(other_x86):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    between = halves.float() * (1 + 2**-11), halves.float() * (1 + 2**-10 + 2**-11), torch.randn(2**16) * 1e5
    for source, dtype in ((halves, torch.float32), *((values, torch.float16) for values in between)):
        found = torch.empty(len(source), dtype=dtype)
        cpu_kernels().read_row(Matrix(source[None]).descriptor(), 0, KINDS[dtype], found.data_ptr())
        torch.testing.assert_close(found, source.to(dtype), rtol=0, atol=0, equal_nan=True)


def assembly_for_arm(functions):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = native.machine_for(ARM)
    except RuntimeError:
        pytest.skip("this build of LLVM has no Arm back end")
    return machine.emit_assembly(native.module_for(functions, ARM))


@pytest.mark.parametrize("kernels", [partial(dots.functions, rounds=True), partial(panels.functions, kind=codes.BF16)])
@pytest.mark.parametrize("name", ["int8", "int4", "mxfp4"])
def test_arm_gets_integer_multiply_adds(name, kernels):
    assembly = assembly_for_arm(kernels(CASES[name]))
    assert "smlal" in assembly
    assert "tbl" in assembly or name != "mxfp4"


def test_arm_gets_vector_code_for_floats():
    for functions in (
        dots.functions(CASES["fp8"], False),
        panels.functions(Dense(kind=codes.BF16), codes.F32),
        low_rank.functions(codes.BF16),
        delta_rule.FUNCTIONS,
        flash.functions(codes.BF16, backward=True),
        pulls.functions(pulls.Form(CASES["int4"], "bf16", "bf16", transposed=False)),
        gate_gradient.functions(Activation(gating=Gating.HALVES), 64, "bf16"),
    ):
        assert "fmla\tv" in assembly_for_arm(functions)
