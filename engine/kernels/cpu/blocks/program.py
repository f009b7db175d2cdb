"""Writing a program for `machine`, and the memory that it runs in."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pagemoe.kernels.cpu import native
from pagemoe.kernels.cpu.blocks import machine
from pagemoe.kernels.cpu.blocks.arrays import ITEM_BYTES, Array
from pagemoe.kernels.cpu.blocks.machine import ABSOLUTE, KEPT, SCRATCH, WEIGHTS
from pagemoe.kernels.cpu.simd import CACHE_LINE, Value
from pagemoe.pager.buffers import round_up
from pagemoe.quant.codes import FIELDS

NAMES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16", torch.int64: "i64"}
_NUMPY = {"f32": np.float32, "i64": np.int64, "bf16": np.int16, "f16": np.int16}  # halves are only copied


class Place(NamedTuple):
    """An array at `offset` bytes from one of a row's bases."""

    base: int
    offset: int
    size: int
    dtype: str = "f32"

    def part(self, start: int, size: int) -> "Place":
        assert 0 <= start <= start + size <= self.size, "a block's sizes do not agree"
        return Place(self.base, self.offset + start * ITEM_BYTES[self.dtype], size, self.dtype)

    def split(self, sizes: Sequence[int]) -> list["Place"]:
        return [self.part(sum(sizes[:n]), size) for n, size in enumerate(sizes)]


class Variant(NamedTuple):
    """A kernel as it is compiled."""

    kernel: Callable[..., None]
    operands: tuple[tuple[int, str] | None, ...]  # the size and dtype of each
    constants: tuple[tuple[str, Hashable], ...]

    def emit(self, task: Value, *addresses: Value) -> None:
        arrays = (kind and Array(address, *kind) for kind, address in zip(self.operands, addresses, strict=False))
        self.kernel(task, *arrays, **dict(self.constants))


Operand: TypeAlias = Place | Tensor | None
_compiled: dict[Variant, int] = {}


def functions_of(variants: Sequence[Variant]) -> native.Functions:
    return {
        f"{v.kernel.__name__}_{n}": (partial(Variant.emit, v), 1 + machine.OPERANDS) for n, v in enumerate(variants)
    }


class Program:
    """Instructions, and how much memory each row needs. It keeps alive the tensors that they point into."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype  # the model's, which says whether products may round their inputs
        self.sizes = {SCRATCH: 0, KEPT: 0}
        self.most_choices = self.choice_bytes = 0  # of a token in one layer, and the scratch of each
        self.variants: dict[int, Variant] = {}  # by instruction
        self._code: list[list[int]] = []
        self._based: list[list[int]] = []
        self._held: list[Any] = []
        self._used, self._most_jobs = 0, 1

    def __len__(self) -> int:
        return len(self._code)

    def scratch(self, size: int, dtype: str = "f32") -> Place:
        """Memory until the next `reuse_scratch`."""
        place = Place(SCRATCH, self._used, size, dtype)
        self._used += round_up(size * ITEM_BYTES[dtype], CACHE_LINE)
        self.sizes[SCRATCH] = max(self.sizes[SCRATCH], self._used)
        return place

    def reuse_scratch(self) -> None:
        self._used = 0

    def kept(self, size: int, dtype: str = "f32") -> Place:
        """Memory that nothing else uses."""
        place = Place(KEPT, self.sizes[KEPT], size, dtype)
        self.sizes[KEPT] += round_up(size * ITEM_BYTES[dtype], CACHE_LINE)
        return place

    def hold(self, thing: object) -> None:
        self._held.append(thing)

    def place(self, tensor: Tensor, page: int = WEIGHTS) -> Place:
        """Of a tensor's own memory, so that a change to it takes effect. A meta tensor lies in an expert's `page`."""
        self.hold(tensor)
        return Place(page if tensor.is_meta else ABSOLUTE, tensor.data_ptr(), tensor.numel(), NAMES[tensor.dtype])

    def add(self, kind: int, fields: Sequence[int | Place] = (), tasks: int = 1) -> int:
        """One instruction, which is a group of its own unless `group` says otherwise. Returns its number."""
        rest = [0] * (FIELDS - len(fields))
        self._code.append([*(f.offset if isinstance(f, Place) else f for f in fields), *rest, kind, 1, 0, tasks])
        self._based.append([*(f.base if isinstance(f, Place) else ABSOLUTE for f in fields), *rest])
        return len(self._code) - 1

    def call(
        self,
        kernel: Callable[..., None],
        *operands: Operand,
        tasks: int = 1,
        spread: bool = False,
        **constants: Hashable,
    ) -> None:
        """With `spread`, the tasks and rows are shared among the threads."""
        assert len(operands) <= machine.OPERANDS
        places = [self.place(operand) if isinstance(operand, Tensor) else operand for operand in operands]
        number = self.add(machine.SPREAD if spread else machine.CALL, [place or 0 for place in places], tasks)
        kinds = tuple(place and (place.size, place.dtype) for place in places)
        self.variants[number] = Variant(kernel, kinds, tuple(constants.items()))

    @contextmanager
    def group(self) -> Iterator[None]:
        """Jobs or calls of one kind that may run at the same time, or a GUESS or EXPERTS and what follows it."""
        start = len(self)
        yield
        if len(self) > start:
            self._code[start][machine.GROUP] = len(self) - start
            if self._code[start][machine.KIND] == machine.MULTIPLY:
                self._most_jobs = max(self._most_jobs, len(self) - start)

    def include(self, expert: "Program", top_k: int) -> None:
        self.variants |= {len(self) + number: variant for number, variant in expert.variants.items()}
        self._code += expert._code
        self._based += expert._based
        self.hold(expert)
        self._most_jobs = max(self._most_jobs, expert._most_jobs * top_k)
        self.most_choices = max(self.most_choices, top_k)
        self.choice_bytes = max(self.choice_bytes, expert.sizes[SCRATCH])

    def finish(self) -> None:
        """Compile the kernels that this process has not compiled yet."""
        if new := [variant for variant in dict.fromkeys(self.variants.values()) if variant not in _compiled]:
            _compiled.update(zip(new, native.compile_functions(functions_of(new)).values(), strict=True))
        self.code, self.based = np.array(self._code, np.int64), np.array(self._based, np.uint8)
        self.code[list(self.variants), machine.KERNEL] = [_compiled[variant] for variant in self.variants.values()]

    def room_for_jobs(self, rows: int) -> np.ndarray:
        return np.empty((rows * self._most_jobs, FIELDS), np.int64)


class Frames:
    """A finished program's memory for some rows."""

    def __init__(self, program: Program, rows: int) -> None:
        self.program, self.rows = program, rows
        self.bases = np.zeros((rows, machine.BASES), np.int64)
        self._choices = np.zeros((rows * program.most_choices, machine.BASES), np.int64)
        self._memory = {base: _allocate(self.bases, base, size) for base, size in program.sizes.items()}
        self._choice_memory = _allocate(self._choices, SCRATCH, program.choice_bytes)
        self._jobs = program.room_for_jobs(rows)

    def view(self, place: Place) -> np.ndarray:
        """`[rows, size]`."""
        end = place.offset + place.size * ITEM_BYTES[place.dtype]
        return self._memory[place.base][:, place.offset : end].view(_NUMPY[place.dtype])

    def run(self, threads: int, start: int = 0, rows: int | None = None, *, guessing: bool = False) -> int:
        """Returns the number of the instruction that needs Python, or at the end the program's length."""
        return machine.run(*self.arguments(threads, start, rows, guessing=guessing))

    def arguments(self, threads: int, start: int, rows: int | None = None, *, guessing: bool) -> tuple[Any, ...]:
        """Those of `machine.run`."""
        program, bases = self.program, self.bases[:rows]
        return program.code, program.based, start, bases, self._choices, self._jobs, guessing, threads


def _allocate(bases: np.ndarray, base: int, size: int) -> np.ndarray:
    memory = np.zeros(len(bases) * size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    bases[:, base] = memory.ctypes.data + start + size * np.arange(len(bases))
    return memory[start : start + len(bases) * size].reshape(len(bases), size)
