"""Interpreting a Triton kernel in a process that can also compile it, and compiling a launch that was seen."""

import functools
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, mangle_type

_LOCK = threading.RLock()  # the interpreter patches modules
_NOTHING = SimpleNamespace(restore=lambda: None)
_patch_language, _convert = interpreter._patch_lang, interpreter._convert_float
_dot = interpreter.InterpreterBuilder.create_dot


@functools.cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


def _convert_as_a_gpu_does(data, source, target, rounding):
    """The interpreter truncates to bf16, where hardware rounds to nearest."""
    if (source, target) == (tl.float32, tl.bfloat16):
        return torch.from_numpy(np.array(data)).bfloat16().view(torch.uint16).numpy()
    if (source, target) == (tl.bfloat16, tl.float32):
        return data.astype(np.uint32) << 16
    return _convert(data, source, target, rounding)


def _widening_dot(builder, left, right, *rest):
    """Triton 3.6's interpreter multiplies bf16 as integers."""
    return _dot(builder, builder.cast_impl(left, tl.float32), builder.cast_impl(right, tl.float32), *rest)


@contextmanager
def interpreting():
    """Yields `run(kernel, grid, *arguments, **constants)`. The language is patched once, and not at every call."""

    def call(self, *arguments, **constants):
        return _interpreted(self.fn).rewrite()(*arguments, **constants)

    with _LOCK, ExitStack() as stack, np.errstate(all="ignore"):
        stack.callback(_patch_language(SimpleNamespace(__globals__={"tl": tl, "core": tl.core})).restore)
        stack.enter_context(mock.patch.object(interpreter, "_patch_lang", lambda _: _NOTHING))
        stack.enter_context(mock.patch.object(interpreter, "_convert_float", _convert_as_a_gpu_does))
        stack.enter_context(mock.patch.object(interpreter.InterpreterBuilder, "create_dot", _widening_dot))
        # Under numpy 2.4 it cannot loop up to a variable.
        stack.enter_context(mock.patch.object(tl.tensor, "__index__", lambda self: self.handle.data.item()))
        # Half of the time goes to overflow checks that only a debug build would act on.
        stack.enter_context(mock.patch.object(TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *_: None))
        stack.enter_context(mock.patch.object(JITFunction, "__call__", call))
        yield lambda kernel, grid, *arguments, **constants: _interpreted(kernel.fn)[grid](*arguments, **constants)


def variant(kernel, arguments, constants):
    """What the compiler is given for a launch, in a form that can be put in a set."""
    given = dict(zip(kernel.arg_names, arguments, strict=False)) | constants
    warps = given.pop("num_warps", 4)
    fixed = {name: value for name, value in given.items() if name in constants or value is None}
    types = {name: "constexpr" if name in fixed else mangle_type(given[name]) for name in kernel.arg_names}
    return kernel, tuple(types.items()), tuple(fixed.items()), warps


def compile_variant(launch, capability):
    kernel, types, fixed, warps = launch
    aligned = {(i,): [["tt.divisibility", 16]] for i, (_, kind) in enumerate(types) if kind.startswith("*")}
    source = triton.compiler.ASTSource(kernel, dict(types), dict(fixed), aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options={"num_warps": warps})
