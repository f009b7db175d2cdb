"""Compiles functions written with `simd`, when they are first needed, and calls them from Numba by address.

Numba's own code thus knows no format, and a format that is never opened is never compiled.
"""

import hashlib
import struct
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from pagemoe.kernels.cpu.simd import Code, Target, Value, host
from pagemoe.pager.files import replace_file

# What writes a function's body, and how many `i64` arguments it is given. No function returns anything.
Functions = Mapping[str, tuple[Callable[..., None], int]]
_I64 = ir.IntType(64)
_CHECKSUM_BYTES = 32
_engines: list[Any] = []  # each owns the memory of its code
_lock = threading.Lock()


def _signature(arguments: int) -> Any:
    return ir.FunctionType(ir.VoidType(), [_I64] * arguments)


def scrap(target: Target) -> Value:
    """An `i64` in a function that is never compiled."""
    function = ir.Function(ir.Module(), _signature(1), "scrap")
    return Value(Code(ir.IRBuilder(function.append_basic_block()), target), function.args[0], "i64")


def share(count: Value, thread: Value, threads: Value) -> tuple[Value, Value]:
    """Where one thread's part of `count` things starts and stops."""
    return count * thread // threads, count * (thread + 1) // threads


def bits_of(number: float) -> int:
    """An `f32`, as a field of a task."""
    return struct.unpack("i", struct.pack("f", number))[0]


def _source_for(functions: Functions, target: Target) -> str:
    """As LLVM IR."""
    module = ir.Module()
    module.triple = target.triple
    for name, (emit, arguments) in functions.items():
        function = ir.Function(module, _signature(arguments), name)
        function.attributes.add("nounwind")
        code = Code(ir.IRBuilder(function.append_basic_block()), target)
        emit(*(Value(code, argument, "i64") for argument in function.args))
        code.builder.ret_void()
    return str(module)


def _parse(source: str) -> Any:
    module = llvm.parse_assembly(source)
    module.verify()
    return module


def module_for(functions: Functions, target: Target) -> Any:
    return _parse(_source_for(functions, target))


def machine_for(target: Target) -> Any:
    kind = llvm.Target.from_triple(target.triple)
    relocation = "static" if kind.name.startswith("x86") else "default"
    return kind.create_target_machine(target.cpu, target.features, 2, relocation, "jitdefault", jit=True)


@njit(cache=True)
def _anchor() -> None:
    """Never called. Machine code is kept in the folder that Numba has chosen for this function's."""


def _machine_code(source: str, target: Target) -> bytes:
    """From the disk if it has been compiled before. A file is its code's checksum, and then the code."""
    name = hashlib.sha256(repr((source, target, llvm.llvm_version_info)).encode()).hexdigest()[:32]
    path = Path(_anchor.stats.cache_path) / f"native-{name}.nbc"
    with suppress(OSError):
        kept = path.read_bytes()
        if kept[:_CHECKSUM_BYTES] == hashlib.sha256(code := kept[_CHECKSUM_BYTES:]).digest():
            return code
    code = machine_for(target).emit_object(_parse(source))
    with suppress(OSError):  # a read-only or full disk costs only the compiling
        replace_file(path, hashlib.sha256(code).digest() + code)
    return code


def compile_functions(functions: Functions) -> dict[str, int]:
    """The address of each function."""
    with _lock:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        code = _machine_code(_source_for(functions, host()), host())
        engine = llvm.create_mcjit_compiler(module_for({}, host()), machine_for(host()))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines.append(engine)
        return {name: engine.get_function_address(name) for name in functions}


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call the function at `address` with a tuple of integers."""

    def generate(context: Any, builder: Any, __: Any, given: Any) -> Any:
        function = builder.inttoptr(given[0], _signature(len(arguments)).as_pointer())
        builder.call(function, [builder.extract_value(given[1], n) for n in range(len(arguments))])
        return context.get_dummy_value()

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), generate


@intrinsic
def keep_alive(_: Any, array: Any) -> Any:
    """Numba frees an array after its last use, and does not count uses of its address."""
    return types.void(array), lambda context, *_: context.get_dummy_value()
