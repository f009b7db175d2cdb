"""Compiles functions written with `simd`, when they are first needed, and calls them from Numba by address.

Numba's own code thus knows no format, and a format that is never opened is never compiled.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pagemoe.kernels.cpu.simd import Code, Target, Value, host

# What writes a function's body, and how many `i64` arguments it is given. No function returns anything.
Functions = Mapping[str, tuple[Callable[..., None], int]]
_I64 = ir.IntType(64)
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


def module_for(functions: Functions, target: Target) -> Any:
    module = ir.Module()
    module.triple = target.triple
    for name, (emit, arguments) in functions.items():
        function = ir.Function(module, _signature(arguments), name)
        function.attributes.add("nounwind")
        code = Code(ir.IRBuilder(function.append_basic_block()), target)
        emit(*(Value(code, argument, "i64") for argument in function.args))
        code.builder.ret_void()
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    return parsed


def machine_for(target: Target) -> Any:
    kind = llvm.Target.from_triple(target.triple)
    relocation = "static" if kind.name.startswith("x86") else "default"
    return kind.create_target_machine(target.cpu, target.features, 2, relocation, "jitdefault", jit=True)


def compile_functions(functions: Functions) -> dict[str, int]:
    """The address of each function."""
    with _lock:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        engine = llvm.create_mcjit_compiler(module_for(functions, host()), machine_for(host()))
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
