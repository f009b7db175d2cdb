"""The kernels of blocks on their own, against torch in float64, at sizes and values that tiny models never reach."""

import math

import pytest
import torch
import torch.nn.functional as F

from pagemoe.kernels.cpu import native
from pagemoe.kernels.cpu.blocks import attention, pointwise, routing
from pagemoe.kernels.cpu.blocks.program import NAMES, Frames, Program, functions_of
from pagemoe.kernels.cpu.simd import Target
from pagemoe.kernels.matrix import cpu_kernels
from pagemoe.kernels.projection import Activation, Curve, Gating, activation_like
from support import assert_same_bits


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def finished(program, threads=1):
    assert cpu_kernels()
    program.finish()
    frames = Frames(program, 1)
    assert frames.run(threads) == len(program)
    return lambda place: torch.from_numpy(frames.view(place))[0]


def attention_program(shape, keys, values, queries, length, sinks=None):
    """Over the first `length` positions of `keys` and `values`, which are `[key heads, capacity, size]`."""
    program = Program(torch.float32)
    state = torch.tensor([keys.data_ptr(), values.data_ptr(), keys.shape[1], length])
    partials, mixed = program.scratch(shape.tasks * shape.task_floats), program.scratch(shape.heads * shape.output_size)
    parts = [part.contiguous() for part in queries.split(shape.key_size, 1)] if shape.latent else [queries, None]
    program.call(attention.attend, partials, state, *parts, tasks=shape.tasks, spread=True, shape=shape, scale=0.3)
    program.call(attention.merge, mixed, partials, state, sinks, tasks=shape.heads, shape=shape)
    return program, mixed


@pytest.mark.parametrize(
    ("heads", "key_heads", "key_size", "value_size", "dtype", "latent"),
    [
        (16, 2, 128, 128, torch.bfloat16, False),
        (14, 2, 72, 40, torch.bfloat16, False),
        (3, 3, 24, 24, torch.float16, False),
        (5, 1, 96, 8, torch.float32, True),
        (6, 1, 64, 32, torch.bfloat16, True),
    ],
)
def test_attention_over_any_number_of_chunks_is_a_softmax(heads, key_heads, key_size, value_size, dtype, latent):
    sizes = {"heads": heads, "key_heads": key_heads, "key_size": key_size, "value_size": value_size}
    shape, sinks = attention.Shape(**sizes, dtype=NAMES[dtype], latent=latent), 3 * random(heads, seed=3)
    queries = random(heads, key_size + latent * value_size, seed=2)
    for length in (1, 63, 64, 129, 2047, 2500):
        keys, values = (random(key_heads, 2501, size, seed=size).to(dtype) for size in (key_size, value_size))
        keys[:, length:] = values[:, length:] = math.nan
        found = []
        for threads in (1, 3):
            program, mixed = attention_program(shape, keys, values, queries, length, sinks)
            found.append(finished(program, threads)(mixed))
        keys, values = (t[:, :length].double().repeat_interleave(heads // key_heads, 0) for t in (keys, values))
        keys, values = (torch.cat([keys, values], 2), keys) if latent else (keys, values)
        weights = torch.cat([0.3 * keys @ queries.double()[..., None], sinks.double()[:, None, None]], 1).softmax(1)
        torch.testing.assert_close(found[0].double(), (weights[:, :-1] * values).sum(1).flatten(), rtol=0, atol=2e-5)
        assert_same_bits(*found)


CURVES = {
    Curve.SWISH: F.silu,
    Curve.GELU: F.gelu,
    Curve.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
    Curve.RELU: F.relu,
    Curve.RELU_SQUARED: lambda x: F.relu(x) ** 2,
}


@pytest.mark.parametrize("curve", CURVES)
def test_activations_are_recognised_and_hold_for_values_of_every_size(curve):
    assert activation_like(CURVES[curve], 64) == Activation(curve=curve)
    x = torch.cat([torch.linspace(-12, 12, 1001), torch.tensor([-1e9, -200, 200, 1e9, math.nan])])
    program = Program(torch.float32)
    program.call(pointwise.activate, y := program.scratch(len(x)), x, activation=Activation(curve=curve))
    torch.testing.assert_close(
        finished(program)(y).double(), CURVES[curve](x.double()), rtol=1e-6, atol=1e-6, equal_nan=True
    )


def test_a_clamp_that_is_not_declared_is_not_mistaken_for_no_clamp():
    def gate(x, limit=math.inf):
        return F.silu(x[..., :32].clamp(max=limit)) * x[..., 32:]

    assert activation_like(gate, 64) == Activation(gating=Gating.HALVES)
    assert activation_like(lambda x: gate(x, 1000), 64) is None


def routing_program(logits, groups=1):
    program = Program(torch.float32)
    choices, weights, spare = program.scratch(4, "i64"), program.scratch(4), program.scratch(4 * len(logits))
    rule = {"groups": groups, "top_groups": 2, "group_rank": 2, "renormalise": True, "epsilon": 0.0, "factor": 1.0}
    program.call(routing.route, choices, weights, logits, None, None, spare, is_sigmoid=groups > 1, **rule)
    return program, choices


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 0.0])
def test_a_router_chooses_distinct_experts_whatever_its_logits(value, groups):
    program, choices = routing_program(torch.full((12,), value), groups)
    assert finished(program)(choices).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (Target("aarch64-unknown-linux-gnu", "generic", "+neon"), "fmla"),
        (Target("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma,+f16c"), "vfmadd"),
    ],
    ids=["neon", "avx2"],
)
def test_the_kernels_compile_for_other_cpus(target, instruction):
    native.llvm.initialize_all_targets()
    native.llvm.initialize_all_asmprinters()
    shape = attention.Shape(heads=4, key_heads=1, key_size=64, value_size=64, dtype="bf16")
    programs = attention_program(shape, *random(2, 1, 1, 64), random(4, 64), 1)[0], routing_program(random(12), 4)[0]
    functions = functions_of([variant for program in programs for variant in program.variants.values()])
    assert instruction in native.machine_for(target).emit_assembly(native.module_for(functions, target))
