"""The inner loops of the CPU kernels, as portable LLVM vector code.

Numba's own vectoriser does not unpack nibbles, and reorders sums as it likes. Here each format is one
function that decodes 32 weights into two vectors, and LLVM lowers those to AVX2, AVX-512 or NEON.
Every address is a plain integer.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pagemoe.quant.codes import BF16, F16, F32, FP8, GROUP, INT4, INT8, MXFP4

STREAMS = 4  # rows read at once; one stream alone leaves the memory bus half idle
_LANES = GROUP // 2
_PREFETCH_BYTES = 512
_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_FLOAT, _HALF = ir.FloatType(), ir.HalfType()
_GROUP_BYTES = {F32: 128, BF16: 64, F16: 64, INT8: 32, INT4: 16, MXFP4: 16, FP8: 32}


def _vector(element: Any) -> Any:
    return ir.VectorType(element, _LANES)


def _all(element: Any, value: float) -> Any:
    return ir.Constant(_vector(element), [value] * _LANES)


class _Emitter:
    def __init__(self, builder: Any) -> None:
        self.b = builder

    def at(self, address: Any, index: Any, stride: int) -> Any:
        return self.b.add(address, self.b.mul(index, _I64(stride)))

    def pointer(self, address: Any, kind: Any, offset: int = 0) -> Any:
        return self.b.inttoptr(self.b.add(address, _I64(offset)), kind.as_pointer())

    def load(self, address: Any, kind: Any, offset: int = 0) -> Any:
        return self.b.load(self.pointer(address, kind, offset), typ=kind, align=1)

    def pair(self, address: Any, element: Any, size: int) -> list[Any]:
        return [self.load(address, _vector(element), half * _LANES * size) for half in (0, 1)]

    def store_pair(self, address: Any, vectors: list[Any], size: int) -> None:
        for half, vector in enumerate(vectors):
            self.b.store(vector, self.pointer(address, vector.type, half * _LANES * size), align=1)

    def splat(self, scalar: Any) -> Any:
        single = self.b.insert_element(ir.Constant(_vector(scalar.type), ir.Undefined), scalar, _I32(0))
        return self.b.shuffle_vector(single, single, _all(_I32, 0))

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, signature, name), arguments)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self.call(f"llvm.fmuladd.v{_LANES}f32", a.type, a, b, c)

    def prefetch(self, address: Any) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), self.pointer(address, _I8, _PREFETCH_BYTES), *map(_I32, (0, 3, 1)))

    def total(self, vector: Any) -> Any:
        width = _LANES
        while width > 1:
            width //= 2
            halves = (ir.Constant(ir.VectorType(_I32, width), list(range(s, s + width))) for s in (0, width))
            vector = self.b.fadd(*(self.b.shuffle_vector(vector, vector, half) for half in halves))
        return self.b.extract_element(vector, _I32(0))

    def floats(self, bits: Any) -> Any:
        return self.b.bitcast(bits, _vector(_FLOAT))

    def minifloats(self, bits: Any, sign_bit: int, shift: int) -> Any:
        """Small floats, moved into the fields of an fp16. The hardware then deals with their subnormals."""
        b = self.b
        sign = b.shl(b.and_(bits, _all(_I16, 1 << sign_bit)), _all(_I16, 15 - sign_bit))
        rest = b.shl(b.and_(bits, _all(_I16, (1 << sign_bit) - 1)), _all(_I16, shift))
        return b.fpext(b.bitcast(b.or_(sign, rest), _vector(_HALF)), _vector(_FLOAT))

    def decode(self, kind: int, row: Any, scales: Any, block_groups: Any, group: Any) -> list[Any]:
        """Group number `group` of a row, as two vectors of fp32."""
        b, data = self.b, self.at(row, group, _GROUP_BYTES[kind])
        if kind == F32:
            return self.pair(data, _FLOAT, 4)
        if kind == F16:
            return [b.fpext(half, _vector(_FLOAT)) for half in self.pair(data, _HALF, 2)]
        if kind == BF16:
            return [self.floats(b.shl(b.zext(v, _vector(_I32)), _all(_I32, 16))) for v in self.pair(data, _I16, 2)]
        if kind == INT8:
            levels = [b.sitofp(v, _vector(_FLOAT)) for v in self.pair(data, _I8, 1)]
            return levels if scales is None else [b.fmul(v, self.splat(self.load(scales, _FLOAT))) for v in levels]
        if kind == FP8:
            block = b.zext(b.udiv(b.trunc(group, _I32), b.trunc(block_groups, _I32)), _I64)
            scale = self.splat(b.fmul(self.load(self.at(scales, block, 4), _FLOAT), _FLOAT(2.0**8)))
            return [b.fmul(self.minifloats(b.zext(v, _vector(_I16)), 7, 7), scale) for v in self.pair(data, _I8, 1)]
        packed = self.load(data, _vector(_I8))
        return (
            self.int4(packed, self.at(scales, group, 4)) if kind == INT4 else self.mxfp4(packed, b.add(scales, group))
        )

    def int4(self, packed: Any, scales: Any) -> list[Any]:
        b, both = self.b, self.splat(self.load(scales, _I32))  # two bf16: the scale, then the offset
        scale, offset = self.floats(b.shl(both, _all(_I32, 16))), self.floats(b.and_(both, _all(_I32, -0x10000)))
        wide = b.zext(packed, _vector(_I32))
        nibbles = b.and_(wide, _all(_I32, 15)), b.lshr(wide, _all(_I32, 4))
        return [self.fma(b.sitofp(v, _vector(_FLOAT)), scale, offset) for v in nibbles]

    def mxfp4(self, packed: Any, scales: Any) -> list[Any]:
        b, wide = self.b, self.b.zext(packed, _vector(_I16))
        scale = self.splat(b.bitcast(b.shl(b.zext(self.load(scales, _I8), _I32), _I32(23)), _FLOAT))
        scale = b.fmul(scale, _all(_FLOAT, 2.0**14))
        high = b.lshr(wide, _all(_I16, 4))
        orders = ([start + lane // 2 + lane % 2 * _LANES for lane in range(_LANES)] for start in (0, _LANES // 2))
        nibbles = (b.shuffle_vector(wide, high, ir.Constant(_vector(_I32), order)) for order in orders)
        return [b.fmul(self.minifloats(v, 3, 9), scale) for v in nibbles]

    def encode(self, kind: int, row: Any, group: Any, vectors: list[Any]) -> None:
        b = self.b
        if kind == F16:
            vectors = [b.fptrunc(v, _vector(_HALF)) for v in vectors]
        elif kind == BF16:  # to nearest, ties to even
            bits = [b.bitcast(v, _vector(_I32)) for v in vectors]
            odd = [b.and_(b.lshr(v, _all(_I32, 16)), _all(_I32, 1)) for v in bits]
            rounded = [b.add(b.add(v, _all(_I32, 0x7FFF)), up) for v, up in zip(bits, odd, strict=True)]
            vectors = [b.trunc(b.lshr(v, _all(_I32, 16)), _vector(_I16)) for v in rounded]
        self.store_pair(self.at(row, group, _GROUP_BYTES[kind]), vectors, _GROUP_BYTES[kind] // GROUP)

    def cases(self, kind: Any, kinds: Any = _GROUP_BYTES) -> Iterator[int]:
        """Emit the caller's loop body once for each kind, behind a test of the run-time `kind`."""
        for known in kinds:
            with self.b.if_then(self.b.icmp_signed("==", kind, _I64(known))):
                yield known

    @contextmanager
    def groups(self, columns: Any) -> Iterator[Any]:
        with cgutils.for_range(self.b, self.b.udiv(columns, _I64(GROUP))) as loop:
            yield loop.index


def _define(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        results = emit(_Emitter(builder), *arguments)
        return (
            context.get_dummy_value()
            if results is None
            else context.make_tuple(builder, signature.return_type, results)
        )

    return signature, generate


_INT, _ADDRESSES = types.int64, types.UniTuple(types.int64, STREAMS)


@intrinsic
def dot_rows(_: Any, kind: Any, rows: Any, scales: Any, block_groups: Any, x: Any, columns: Any) -> Any:
    """The products of `STREAMS` rows with the fp32 vector at `x`. Each depends on its own row alone."""

    def emit(e: _Emitter, kind: Any, rows: Any, scales: Any, block_groups: Any, x: Any, columns: Any) -> list[Any]:
        b = e.b
        # One sum for each stream: two would not fit in AVX2's registers.
        sums = [cgutils.alloca_once_value(b, _all(_FLOAT, 0.0)) for _ in range(STREAMS)]
        streams = [(total, b.extract_value(rows, n), b.extract_value(scales, n)) for n, total in enumerate(sums)]
        for known in e.cases(kind):
            with e.groups(columns) as group:
                inputs = e.pair(e.at(x, group, 4 * GROUP), _FLOAT, 4)
                for total, row, own_scales in streams:
                    e.prefetch(e.at(row, group, _GROUP_BYTES[known]))
                    weights = e.decode(known, row, None if known == INT8 else own_scales, block_groups, group)
                    for weight, value in zip(weights, inputs, strict=True):
                        b.store(e.fma(weight, value, b.load(total)), total)
            for total, _, own_scales in streams if known == INT8 else ():  # one scale serves the whole row
                b.store(b.fmul(b.load(total), e.splat(e.load(own_scales, _FLOAT))), total)
        return [e.total(b.load(total)) for total in sums]

    return _define(types.UniTuple(types.float32, STREAMS)(_INT, _ADDRESSES, _ADDRESSES, _INT, _INT, _INT), emit)


@intrinsic
def convert_row(_: Any, kind: Any, row: Any, scales: Any, block_groups: Any, to: Any, target: Any, columns: Any) -> Any:
    """Decode a row, and store it at `target` as the floating kind `to`."""

    def emit(
        e: _Emitter, kind: Any, row: Any, scales: Any, block_groups: Any, to: Any, target: Any, columns: Any
    ) -> None:
        for known in e.cases(kind):
            for wanted in e.cases(to, (F32, BF16, F16)):
                with e.groups(columns) as group:
                    e.encode(wanted, target, group, e.decode(known, row, scales, block_groups, group))

    return _define(types.void(*[_INT] * 7), emit)


@intrinsic
def add_row(_: Any, kind: Any, row: Any, factor: Any, target: Any, columns: Any) -> Any:
    """Add `factor` times a row of a floating kind to the fp32 vector at `target`."""

    def emit(e: _Emitter, kind: Any, row: Any, factor: Any, target: Any, columns: Any) -> None:
        for known in e.cases(kind, (F32, BF16, F16)):
            with e.groups(columns) as group:
                pairs = zip(
                    e.decode(known, row, None, None, group), e.decode(F32, target, None, None, group), strict=True
                )
                e.encode(F32, target, group, [e.fma(value, e.splat(factor), old) for value, old in pairs])

    return _define(types.void(_INT, _INT, types.float32, _INT, _INT), emit)


@intrinsic
def store_float(_: Any, address: Any, value: Any) -> Any:
    def emit(e: _Emitter, address: Any, value: Any) -> None:
        e.b.store(value, e.pointer(address, _FLOAT))

    return _define(types.void(_INT, types.float32), emit)
