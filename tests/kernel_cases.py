"""Random matrices in every format, inputs for attention, and the bounds that kernels are held to."""

import math

import gguf
import torch
from quant_support import decode

from pagemoe.kernels.attention import attend_on_cpu
from pagemoe.kernels.matrix import Matrix
from pagemoe.kernels.pulling import pull, transpose
from pagemoe.quant.formats import BlockFp8, Int4, Int8, Mxfp4
from pagemoe.quant.gguf import FORMATS, GgufFormat
from pagemoe.quant.grouped import GroupedInt, Nvfp4

CASES = {"int8": Int8(), "int4": Int4(), "mxfp4": Mxfp4(), "fp8": BlockFp8((128, 128)), "fp8-thin": BlockFp8((3, 32))}
PUBLISHED = {format.name: format for format in FORMATS.values() if format.gpu_decoder} | {
    "zeroed4": GroupedInt((1, 128), has_zeros=True),
    "zeroed8": GroupedInt((1, 64), 8, has_zeros=True),
    "grouped4": GroupedInt((1, 32), 4, torch.bfloat16),
    "grouped8": GroupedInt((1, 32), 8, torch.float32),
    "nvfp4": Nvfp4(),
}
DENSE = ("float32", "bfloat16", "float16")


def case(name, rows=263, columns=352):
    """Random bytes, so that every code occurs. Neither side fills its last tile or block."""
    generator = torch.Generator().manual_seed(0)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator, dtype=torch.uint8)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    if name in DENSE:
        return Matrix(normal(rows, columns).to(getattr(torch, name)))
    if name in PUBLISHED:
        return Matrix.of(PUBLISHED[name], PUBLISHED[name].sample(rows, columns, generator))
    format = CASES[name]
    data = integers(0, 256, rows, format.specs(rows, columns)[0].shape[1])
    if name == "int8":
        return Matrix(data.view(torch.int8), normal(rows, 1) / 100, format)
    if name == "int4":
        return Matrix(data, normal(rows, columns // 32, 2).bfloat16(), format)
    if name == "mxfp4":
        return Matrix(data, integers(120, 130, rows, columns // 32), format)
    data[data % 128 == 127] = 0  # NaN
    grid = -(-rows // format.block[0]), -(-columns // format.block[1])
    return Matrix(data.view(torch.float8_e4m3fn), normal(*grid) / 100, format)


def exact_weights(matrix):
    if matrix.format is None:
        return matrix.data.double()
    if isinstance(matrix.format, GgufFormat):
        kind = gguf.GGMLQuantizationType[matrix.format.name]
        return torch.from_numpy(gguf.dequantize(matrix.data.numpy(), kind)).double()
    if isinstance(matrix.format, GroupedInt | Nvfp4):  # tests/quant holds these to their makers' libraries
        return matrix.format.dequantise(*matrix.tensors).double()
    return decode(matrix.format.name, matrix.data, matrix.scales, matrix.format.block)


def assert_product(found, x, weights, rounding=0.0, span=None):
    """Within a few fp32 roundings of the sum of the terms' sizes, and `rounding` of the result.

    With a `span`, each input may also be off by half a step of a 16-bit integer that reaches its span's largest.
    """
    x = x.detach().double()
    expected = x @ weights.T
    assert found.shape == expected.shape
    allowed = 5e-7 * (x.abs() @ weights.abs().T) + rounding * expected.abs()
    if span:
        steps = torch.cat([part.abs().amax(1, keepdim=True).expand_as(part) for part in x.split(span, 1)], 1) / 32767
        allowed += steps / 2 @ weights.abs().T
    assert ((found.double() - expected).abs() <= allowed).all()


def assert_pulls(name, tokens, dtype=torch.bfloat16):
    """An input's gradient through the format, and a weight's. Only the rounding of weights to bf16 is let off."""
    matrix, generator = case(name, 96, 768 if name in PUBLISHED else 352), torch.Generator().manual_seed(1)
    dy, x = (torch.randn(tokens, width, generator=generator).to(dtype) for width in (96, 160))
    found, weights = pull(dy, matrix, torch.float32), exact_weights(matrix)
    error, sizes = (found - dy.double() @ weights).abs(), dy.double().abs() @ weights.abs()
    assert (error <= sizes * (2**-8 if matrix.format and dtype == torch.bfloat16 else 1e-6)).all()
    assert error.norm() <= 2**-8 * found.norm()
    assert_product(pull(transpose(dy), Matrix(x), torch.float32), dy.T, x.double().T)


def attention_inputs(queries, keys, key_heads=4, key_size=48, value_size=32, dtype=torch.bfloat16):
    """A batch of two, with 12 heads. Queries lie token by token, and keys and values in a store with spare rows."""
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(2, queries, 12, key_size, generator=generator).to(dtype).transpose(1, 2)
    key, value = (torch.randn(2, key_heads, keys + 5, n, generator=generator).to(dtype) for n in (key_size, value_size))
    key[:, :, keys:] = value[:, :, keys:] = math.nan
    return query, key[:, :, :keys], value[:, :, :keys]


def attention_and_gradients(attend, inputs, seen):
    inputs = [None if t is None else t.detach().requires_grad_() for t in inputs]
    output = attend(*inputs[:3], seen, inputs[3], 0.3)
    dy = torch.randn(output.shape, generator=torch.Generator().manual_seed(2)).bfloat16().to(output.dtype)
    return output.detach(), *torch.autograd.grad(output, [t for t in inputs if t is not None], dy)


def _whole_scores(query, key, value, seen, sinks, scale):
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    scores = scale * query @ key.mT
    scores = scores.masked_fill(~(torch.ones_like(scores).tril().bool() if seen is None else seen), -math.inf)
    sink = torch.full((query.shape[1],), -1e200, dtype=query.dtype) if sinks is None else sinks
    weights = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:3], 1)], -1).softmax(-1)
    return (weights[..., :-1] @ value).transpose(1, 2)


def assert_attends(query, key, value, seen, sinks):
    """The kernel's output, which must be float64's but for its last rounding. Gradients start from that output."""
    inputs, eps = (query, key, value, sinks), torch.finfo(query.dtype).eps
    found = attention_and_gradients(attend_on_cpu, inputs, seen)
    expected = attention_and_gradients(_whole_scores, [None if t is None else t.double() for t in inputs], seen)
    torch.testing.assert_close(found[0].double(), expected[0], rtol=eps / 2, atol=1e-5)
    for own, exact in zip(found[1:], expected[1:], strict=True):
        assert (own - exact).norm() < eps * exact.norm() and (own - exact).abs().max() < 2 * eps * exact.abs().max()
    return found[0]
