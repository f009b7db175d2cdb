"""The squared norm of half-precision values, with no wide copy of them."""

from functools import cache, partial

from pagemoe.kernels.cpu import native
from pagemoe.kernels.cpu.simd import Value

# A task's fields. TOTALS gets an fp32 sum for each of COUNT runs, so the number of threads changes no bit.
VALUES, TOTALS, COUNT = range(3)
RUN = 4096
_LANES = 64


def _sum_runs(dtype: str, task: Value, *threads: Value) -> None:
    def run(number: Value) -> None:
        def step(i: Value, total: Value) -> list[Value]:
            values = (task.field(VALUES) + (number * RUN + i) * 2).load_floats(dtype, _LANES)
            return [values.fma(values, total)]

        (total,) = task.code.loop(0, RUN, _LANES, step, [task.code.constant(0, "f32", _LANES)])
        (task.field(TOTALS) + number * 4).store(total.sum())

    task.code.loop(*native.share(task.field(COUNT), *threads), 1, run)


@cache
def kernel(dtype: str) -> int:
    return native.compile_functions({"squares": (partial(_sum_runs, dtype), 3)})["squares"]
