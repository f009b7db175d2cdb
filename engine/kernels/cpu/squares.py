"""The squared norm of bf16 values, with no wide copy of them."""

from functools import cache, partial

from pagemoe.kernels.cpu import native
from pagemoe.kernels.cpu.simd import Value

# A task's fields. TOTALS gets an fp32 sum for each of COUNT runs, so the number of threads changes no bit.
VALUES, TOTALS, COUNT = range(3)
_LANES = 64


def _sum_runs(size: int, task: Value, *threads: Value) -> None:
    def run(number: Value) -> None:
        def step(i: Value, total: Value) -> list[Value]:
            values = (task.field(VALUES) + (number * size + i) * 2).load_floats("bf16", _LANES)
            return [values.fma(values, total)]

        (total,) = task.code.loop(0, size, _LANES, step, [task.code.constant(0, "f32", _LANES)])
        (task.field(TOTALS) + number * 4).store(total.sum())

    task.code.loop(*native.share(task.field(COUNT), *threads), 1, run)


@cache
def kernel(size: int) -> int:
    """For runs of this size."""
    return native.compile_functions({"squares": (partial(_sum_runs, size), 3)})["squares"]
