"""Random matrices in every format, and the bound that their products are held to."""

import gguf
import torch
from quant_support import decode

from pagemoe.kernels.matrix import Matrix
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
