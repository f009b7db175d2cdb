"""Vector code written like numpy and emitted as LLVM IR, which LLVM lowers to AVX2, AVX-512, NEON or plain code.

Numba's own vectoriser neither unpacks nibbles nor finds integer dot products, and it reorders sums as it likes.
Nothing here is reordered. Every address is an `i64`.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce, update_wrapper
from typing import Any, TypeAlias

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba.core import cgutils

Operand: TypeAlias = "Value | float | Sequence[float]"
_FLOATS = {"f16": ir.HalfType(), "f32": ir.FloatType()}
_I32 = ir.IntType(32)
CACHE_LINE = 64


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str  # as LLVM lists them: "+avx2,-avx512f"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx2") else 16


@cache
def host() -> Target:
    """The CPU that Numba compiles for, so NUMBA_CPU_NAME and NUMBA_CPU_FEATURES govern these kernels too."""
    from numba.core.codegen import get_host_cpu_features

    name, features = numba.config.CPU_NAME, numba.config.CPU_FEATURES
    features = get_host_cpu_features() if features is None else features
    return Target(llvm.get_process_triple(), name or llvm.get_host_cpu_name(), features)


def _type(dtype: str, lanes: int | None) -> Any:
    element = _FLOATS.get(dtype) or ir.IntType(int(dtype[1:]))
    return element if lanes is None else ir.VectorType(element, lanes)


class Code:
    """The function that is being written."""

    def __init__(self, builder: Any, target: Target) -> None:
        self.builder, self.target = builder, target

    def constant(self, values: float | Sequence[float], dtype: str, lanes: int | None = None) -> "Value":
        cast = float if dtype in _FLOATS else int
        if isinstance(values, Sequence):
            return Value(self, ir.Constant(_type(dtype, len(values)), [cast(value) for value in values]), dtype)
        if lanes is not None:
            return self.constant([values] * lanes, dtype)
        return Value(self, ir.Constant(_type(dtype, None), cast(values)), dtype)

    def table(self, name: str, data: bytes) -> "Value":
        """The address of constant bytes, which the module holds once under `name`."""
        module = self.builder.module
        found = module.globals.get(name) or cgutils.global_constant(module, name, cgutils.make_bytearray(data))
        return Value(self, self.builder.ptrtoint(found, _type("i64", None)), "i64")

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)

    def loop(
        self,
        start: "Value | int",
        stop: "Value | int",
        step: int,
        body: Callable[..., Sequence["Value"] | None],
        carried: Sequence["Value"] = (),
    ) -> list["Value"]:
        """`for index in range(start, stop, step): carried = body(index, *carried)`, and then `carried`."""
        b, before = self.builder, self.builder.block
        head, inside, after = (b.append_basic_block() for _ in range(3))
        b.branch(head)
        b.position_at_end(head)
        firsts = [start if isinstance(start, Value) else self.constant(start, "i64"), *carried]
        index, *values = (Value(self, b.phi(first.ir.type), first.dtype) for first in firsts)
        b.cbranch((index < stop).ir, inside, after)
        b.position_at_end(inside)
        results = body(index, *values) or ()
        for phi, first, last in zip((index, *values), firsts, (index + step, *results), strict=True):
            phi.ir.add_incoming(first.ir, before)
            phi.ir.add_incoming(last.ir, b.block)
        b.branch(head)
        b.position_at_end(after)
        return values

    def when(self, condition: "Value") -> Any:
        """A context whose code runs only if `condition` holds."""
        return self.builder.if_then(condition.ir)


class Value:
    """A scalar or a vector. `dtype` is `f16`, `f32`, or `u` or `i` and a number of bits."""

    def __init__(self, code: Code, value: Any, dtype: str) -> None:
        self.code, self.ir, self.dtype = code, value, dtype

    @property
    def lanes(self) -> int | None:
        return getattr(self.ir.type, "count", None)

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS

    @property
    def bits(self) -> int:
        return int(self.dtype[1:])

    def __len__(self) -> int:
        return self.ir.type.count

    def __bool__(self) -> bool:
        raise TypeError("a value is not known while its code is written")

    def _like(self, value: Any, dtype: str | None = None) -> "Value":
        return Value(self.code, value, dtype or self.dtype)

    def _matched(self, *others: Operand) -> list[Any]:
        """This and the others, with numbers made constants and scalars broadcast."""
        values = [self, *(o if isinstance(o, Value) else self.code.constant(o, self.dtype, self.lanes) for o in others)]
        lanes = max(value.lanes or 0 for value in values)
        return [(value.splat(lanes) if lanes and value.lanes is None else value).ir for value in values]

    def _apply(self, other: Operand, signed: str, unsigned: str | None = None, floating: str | None = None) -> "Value":
        name = floating if self.is_float else unsigned if self.dtype[0] == "u" else None
        return self._like(getattr(self.code.builder, name or signed)(*self._matched(other)))

    def __add__(self, other: Operand) -> "Value":
        return self._apply(other, "add", floating="fadd")

    def __sub__(self, other: Operand) -> "Value":
        return self._apply(other, "sub", floating="fsub")

    def __mul__(self, other: Operand) -> "Value":
        return self._apply(other, "mul", floating="fmul")

    def __truediv__(self, other: Operand) -> "Value":
        return self._apply(other, "fdiv")

    def __floordiv__(self, other: Operand) -> "Value":
        """Of integers that are not negative."""
        return self._apply(other, "udiv")

    def __mod__(self, other: Operand) -> "Value":
        return self._apply(other, "urem")

    def __and__(self, other: Operand) -> "Value":
        return self._apply(other, "and_")

    def __or__(self, other: Operand) -> "Value":
        return self._apply(other, "or_")

    def __xor__(self, other: Operand) -> "Value":
        return self._apply(other, "xor")

    def __lshift__(self, other: Operand) -> "Value":
        return self._apply(other, "shl")

    def __rshift__(self, other: Operand) -> "Value":
        return self._apply(other, "ashr", "lshr")

    def __neg__(self) -> "Value":
        return self * -1

    __radd__, __rmul__ = __add__, __mul__

    def _compare(self, operator: str, other: Operand) -> "Value":
        b = self.code.builder
        compare = b.fcmp_ordered if self.is_float else b.icmp_unsigned if self.dtype[0] == "u" else b.icmp_signed
        return self._like(compare(operator, *self._matched(other)), "u1")

    def __lt__(self, other: Operand) -> "Value":
        return self._compare("<", other)

    def __gt__(self, other: Operand) -> "Value":
        return self._compare(">", other)

    def equals(self, other: Operand) -> "Value":
        return self._compare("==", other)

    def where(self, condition: "Value", other: Operand) -> "Value":
        return self._like(self.code.builder.select(condition.ir, *self._matched(other)))

    def minimum(self, other: Operand) -> "Value":
        return self.where(self < other, other)

    def maximum(self, other: Operand) -> "Value":
        return self.where(self > other, other)

    def fma(self, factor: Operand, addend: Operand) -> "Value":
        """`self * factor + addend`, rounded once where the CPU can."""
        arguments = self._matched(factor, addend)
        kind = arguments[0].type
        name = f"v{kind.count}f32" if isinstance(kind, ir.VectorType) else "f32"
        return self._like(self.code.call(f"llvm.fmuladd.{name}", kind, *arguments))

    def add_bf16_pairs(self, a: "Value", b: "Value") -> "Value":
        """These 16 sums plus the products of two bf16 in each `i32` lane. It needs the feature `avx512bf16`."""
        return self._like(self.code.call("llvm.x86.avx512bf16.dpbf16ps.512", self.ir.type, self.ir, a.ir, b.ir))

    def to(self, dtype: str) -> "Value":
        """The same numbers. Floats do not convert to integers."""
        bits, signed = int(dtype[1:]), self.dtype[0] == "i"
        if dtype in _FLOATS and not self.is_float:
            name = "sitofp" if signed else "uitofp"
        elif bits == self.bits:
            return self._like(self.ir, dtype)
        elif self.is_float and self.code.target.triple.startswith("x86") and not self.code.target.has("f16c"):
            return _from_half(self) if bits > self.bits else _to_half(self)
        elif self.is_float:
            name = "fpext" if bits > self.bits else "fptrunc"
        else:
            name = "trunc" if bits < self.bits else "sext" if signed else "zext"
        return self._like(getattr(self.code.builder, name)(self.ir, _type(dtype, self.lanes)), dtype)

    def bf16_bits(self) -> "Value":
        """These `f32` rounded to nearest, as `u16`."""
        bits = self.view("u32")
        return ((bits + 0x7FFF + (bits >> 16 & 1)).where(self.equals(self), 0x7FC00000) >> 16).to("u16")

    def view(self, dtype: str) -> "Value":
        """The same bits, the lowest first."""
        lanes = (self.lanes or 1) * self.bits // int(dtype[1:])
        kind = _type(dtype, None if self.lanes is None and lanes == 1 else lanes)
        return self._like(self.code.builder.bitcast(self.ir, kind), dtype)

    def __getitem__(self, index: int | slice | Sequence[int]) -> "Value":
        if isinstance(index, int):
            return self._like(self.code.builder.extract_element(self.ir, _I32(index)))
        order = list(range(len(self))[index] if isinstance(index, slice) else index)
        return self if order == list(range(len(self))) else self.shuffle(self, order)

    def shuffle(self, other: "Value", order: Sequence[int]) -> "Value":
        """Lanes of this vector followed by `other`."""
        return self._like(self.code.builder.shuffle_vector(self.ir, other.ir, self.code.constant(order, "i32").ir))

    def splat(self, lanes: int) -> "Value":
        empty = ir.Constant(_type(self.dtype, 1), ir.Undefined)
        return self._like(self.code.builder.insert_element(empty, self.ir, _I32(0)))[[0] * lanes]

    def padded(self, lanes: int) -> "Value":
        """With zeros after it."""
        order = [min(lane, len(self)) for lane in range(lanes)]
        return self if lanes == len(self) else self.shuffle(self.code.constant(0, self.dtype, len(self)), order)

    def split(self, lanes: int) -> list["Value"]:
        return [self[start : start + lanes] for start in range(0, len(self), lanes)]

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """All lanes as one scalar, by halving."""
        return self[0] if len(self) == 1 else combine(*self.split(len(self) // 2)).fold(combine)

    def sum(self) -> "Value":
        return self.fold(Value.__add__)

    def lookup(self, table: Sequence[int]) -> "Value":
        """The `i8` entries of a table of 16, at these `u8` places."""
        code, target = self.code, self.code.target
        width = min(len(self), target.vector_bytes)
        if (target.has("ssse3") or target.has("avx2")) and width >= 16:
            name = "llvm.x86." + {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[width]
        elif target.triple.startswith(("aarch64", "arm64")) and width == 16:
            name = "llvm.aarch64.neon.tbl1.v16i8"
        else:
            entries = [code.constant(entry, "i8", len(self)) for entry in table]
            return reduce(lambda found, n: entries[n].where(self.equals(n), found), range(1, 16), entries[0])
        repeated = code.constant(list(table) * (width // 16), "i8").ir
        return concat([self._like(code.call(name, repeated.type, repeated, v.ir), "i8") for v in self.split(width)])

    # An `i64` as an address.

    def _pointer(self, kind: Any) -> Any:
        return self.code.builder.inttoptr(self.ir, kind.as_pointer())

    def load(self, dtype: str, lanes: int | None = None) -> "Value":
        return self._like(self.code.builder.load(self._pointer(_type(dtype, lanes)), align=1), dtype)

    def store(self, value: "Value") -> None:
        self.code.builder.store(value.ir, self._pointer(value.ir.type), align=1)

    def field(self, index: int) -> "Value":
        """An entry of the `i64` array here."""
        return (self + 8 * index).load("i64")

    def prefetch(self, level: int = 1) -> None:
        """Into that level of the cache. It never faults."""
        arguments = self._pointer(ir.IntType(8)), _I32(0), _I32(4 - level), _I32(1)
        self.code.call("llvm.prefetch.p0", ir.VoidType(), *arguments)

    def load_floats(self, dtype: str, lanes: int) -> "Value":
        """As `f32`, from `f32`, `f16` or `bf16`."""
        if dtype == "bf16":
            return (self.load("u16", lanes).to("u32") << 16).view("f32")
        return self.load(dtype, lanes).to("f32")

    def store_floats(self, value: "Value", dtype: str) -> None:
        """To nearest, with ties to even."""
        self.store(value.bf16_bits() if dtype == "bf16" else value.to(dtype))


def _from_half(halves: Value) -> Value:
    """Without F16C, LLVM would call a function that a process may not have. Nor may `_to_half` leave it to LLVM."""
    bits = halves.view("u16").to("u32")
    size = (bits & 0x7FFF) << 13
    finite = (size.view("f32") * 2.0**112).view("u32")
    return (finite.where(size < 0x7C00 << 13, size | 0x7F800000) | (bits & 0x8000) << 16).view("f32")


def _to_half(values: Value) -> Value:
    bits = values.view("u32")
    size = bits & 0x7FFFFFFF
    subnormal = (size.view("f32") + 0.5).view("u32") - 0x3F000000
    normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1) >> 13).minimum(0x7C00)
    found = subnormal.where(size < 113 << 23, normal).where(size < 0x7F800001, 0x7E00)
    return (found | bits >> 16 & 0x8000).to("u16").view("f16")


def concat(values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    left, right = concat(values[: len(values) // 2]), concat(values[len(values) // 2 :])
    width = max(len(left), len(right))
    return left.padded(width).shuffle(right.padded(width), [*range(len(left)), *range(width, width + len(right))])


class PairSums:
    """Sums of products of `i16` vectors, in which each two neighbours share an `i32` lane. They are exact.

    x86 multiplies and adds neighbours in one instruction, which LLVM joins to the sum where there is VNNI. Elsewhere
    neighbours stay apart until the end, so that NEON needs only its widening multiply-add.
    """

    def __init__(self, target: Target) -> None:
        self._paired = target.has("sse2") or target.has("avx2")

    def zero(self, code: Code, pairs: int) -> Value:
        return code.constant(0, "i32", pairs if self._paired else 2 * pairs)

    def add(self, total: Value | None, a: Value, b: Value) -> Value:
        if self._paired:
            name = "llvm.x86." + {8: "sse2.pmadd.wd", 16: "avx2.pmadd.wd", 32: "avx512.pmaddw.d.512"}[len(a)]
            product = Value(a.code, a.code.call(name, _type("i32", len(a) // 2), a.ir, b.ir), "i32")
        else:
            product = a.to("i32") * b.to("i32")
        return product if total is None else total + product

    def finish(self, total: Value) -> Value:
        """As `f32`."""
        return (total if self._paired else total[::2] + total[1::2]).to("f32")


def intrinsic(result: Any, *parameters: Any) -> Callable[[Callable[..., Value | None]], Any]:
    """Make a function of `Value`s callable from Numba. The types are Numba's `int64`, `float32` or `void`."""

    def define(emit: Callable[..., Value | None]) -> Any:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            code, kinds = Code(builder, host()), ("f32" if p == numba.float32 else "i64" for p in parameters)
            found = emit(*(Value(code, argument, kind) for argument, kind in zip(arguments, kinds, strict=True)))
            return context.get_dummy_value() if found is None else found.ir

        def typer(*_: Any, **__: Any) -> Any:
            return result(*parameters), generate

        # Numba counts the arguments by the signature of the function that types them.
        own = inspect.signature(emit)
        first = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        update_wrapper(typer, emit).__signature__ = own.replace(parameters=[first, *own.parameters.values()])  # type: ignore[attr-defined]
        return numba.extending.intrinsic(typer)

    return define
