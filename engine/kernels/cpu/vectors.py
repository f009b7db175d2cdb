"""Small vector operations on dense rows, for Numba's code to call. Rows are whole groups."""

from functools import partial

from numba import float32, int64, void

from pagemoe.kernels.cpu.simd import Value, intrinsic
from pagemoe.quant.codes import FLOAT_NAMES, GROUP


def _at(row: Value, column: Value, dtype: str) -> Value:
    return row + column * (4 if dtype == "f32" else 2)


@intrinsic(void, *[int64] * 7)
def convert_row(kind: Value, row: Value, _: Value, __: Value, to: Value, target: Value, columns: Value) -> None:
    """Store a row of the floating `kind` at `target`, as the floating kind `to`."""

    def step(source: str, wanted: str, column: Value) -> None:
        _at(target, column, wanted).store_floats(_at(row, column, source).load_floats(source, GROUP), wanted)

    for known, source in FLOAT_NAMES.items():
        for other, wanted in FLOAT_NAMES.items():
            with kind.code.when(kind.equals(known) & to.equals(other)):
                kind.code.loop(0, columns, GROUP, partial(step, source, wanted))


@intrinsic(void, int64, int64, float32, int64, int64)
def add_row(kind: Value, row: Value, factor: Value, target: Value, columns: Value) -> None:
    """Add `factor` times a row of a floating kind to the fp32 vector at `target`."""

    def step(dtype: str, column: Value) -> None:
        place = target + column * 4
        place.store(_at(row, column, dtype).load_floats(dtype, GROUP).fma(factor, place.load("f32", GROUP)))

    for known, dtype in FLOAT_NAMES.items():
        with kind.code.when(kind.equals(known)):
            kind.code.loop(0, columns, GROUP, partial(step, dtype))


@intrinsic(void, int64, float32)
def store_float(address: Value, value: Value) -> None:
    address.store(value)
