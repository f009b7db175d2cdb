"""Charts as plain geometry, which page.html draws as SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

MOST_POINTS = 400  # a longer series is averaged down, so that a week's run makes a page no larger than an hour's
LEFT, TOP, WIDTH, HEIGHT = 62, 8, 450, 200  # of the plotting area
SHADES = 24
Label = Callable[[float], str]


def plain(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def percent(value: float) -> str:
    return f"{value:.0%}"


def averaged(values: ArrayLike, most: int = MOST_POINTS) -> np.ndarray:
    """Means over runs of neighbours along the first axis, so that at most `most` are left."""
    array = np.asarray(values, np.float64)
    return array if len(array) <= most else np.stack([part.mean(0) for part in np.array_split(array, most)])


class Mark(NamedTuple):
    name: str
    path: str
    dots: list[tuple[float, float, str]]  # each with the text shown on hover


@dataclass(frozen=True)
class Chart:
    kind: ClassVar[str] = "chart"
    title: str
    note: str
    x_name: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[Mark]
    filled: bool


def chart(
    title: str,
    note: str,
    series: Mapping[str, tuple[ArrayLike, ArrayLike]],
    *,
    x_name: str = "step",
    y_label: Label = plain,
    from_zero: bool = True,
    stacked: bool = False,
) -> Chart:
    """Lines, or with `stacked` areas on top of each other, which must then share their x values."""
    points = {name: (averaged(xs), averaged(ys)) for name, (xs, ys) in series.items() if np.size(xs)}
    floors = {}
    if stacked:
        tops = np.cumsum([ys for _, ys in points.values()], axis=0)
        floors = {name: top - ys for (name, (_, ys)), top in zip(points.items(), tops, strict=True)}
        points = {name: (xs, top) for (name, (xs, _)), top in zip(points.items(), tops, strict=True)}
    every_x, every_y = (np.concatenate([pair[axis] for pair in points.values()]) for axis in (0, 1))
    x_axis = _Axis(every_x.min(), every_x.max(), LEFT, WIDTH, whole=True)
    y_axis = _Axis(0 if from_zero else every_y.min(), every_y.max(), TOP + HEIGHT, -HEIGHT, whole=False)
    marks = []
    for name, (xs, ys) in points.items():
        dots = [(x_axis(x), y_axis(y), f"{x_name} {plain(x)}: {y_label(y)}") for x, y in zip(xs, ys, strict=True)]
        outline = [dot[:2] for dot in dots]
        if stacked:
            outline += [(x_axis(x), y_axis(y)) for x, y in zip(xs[::-1], floors[name][::-1], strict=True)]
        marks.append(Mark(name, "M" + "L".join(f"{x} {y}" for x, y in outline), dots if len(dots) <= 24 else []))
    return Chart(title, note, x_name, x_axis.ticks(plain), y_axis.ticks(y_label), marks, stacked)


class _Axis:
    """Maps values to pixels. An axis of `whole` numbers ends at its data, and any other at round values."""

    def __init__(self, low: float, high: float, start: int, length: int, *, whole: bool) -> None:
        span = (high - low) or abs(high) or 1.0
        power = 10 ** math.floor(math.log10(span / 5))
        self._step = max(next(m * power for m in (1, 2, 5, 10) if m * power >= span / 5), whole)
        if not whole:
            low, high = math.floor(low / self._step) * self._step, math.ceil(high / self._step - 1e-9) * self._step
        self._low, self._high, self._start, self._length = low, high if high > low else low + self._step, start, length

    def __call__(self, value: float) -> float:
        return round(float(self._start + self._length * (value - self._low) / (self._high - self._low)), 1)

    def ticks(self, label: Label) -> list[tuple[float, str]]:
        first, last = math.ceil(self._low / self._step - 1e-9), math.floor(self._high / self._step + 1e-9)
        return [(self(n * self._step), label(n * self._step)) for n in range(first, last + 1)]


@dataclass(frozen=True)
class HeatMap:
    kind: ClassVar[str] = "heat"
    title: str
    note: str
    x_name: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    shades: list[tuple[float, str]]  # an opacity, and the path of the cells that have it
    darkest: str


def heat_map(
    title: str, note: str, rows: Mapping[int, Sequence[float]], *, x_name: str, label: Label, x_step: float = 1.0
) -> HeatMap:
    """A row for each layer. `x_step` is how much of `x_name` one column covers."""
    columns, most = max(map(len, rows.values())), max(max(row) for row in rows.values()) or 1.0
    width, height, paths = WIDTH / columns, HEIGHT / len(rows), [""] * (SHADES + 1)
    for y, row in enumerate(rows.values()):
        for x, value in enumerate(row):
            # Neighbours round their shared edge alike, so no seam shows.
            left, right = LEFT + x * width, LEFT + (x + 1) * width
            top, bottom = TOP + y * height, TOP + (y + 1) * height
            cell = f"M{left:.1f} {top:.1f}H{right:.1f}V{bottom:.1f}H{left:.1f}z"
            paths[math.ceil(SHADES * value / most)] += cell
    x_ticks = [(LEFT + (x + 0.5) * width, plain(round(x * x_step))) for x in range(0, columns, -(-columns // 8))]
    y_ticks = [(TOP + (y + 0.5) * height, f"layer {layer}") for y, layer in enumerate(rows)][:: -(-len(rows) // 8)]
    shades = [(round(shade / SHADES, 2), path) for shade, path in enumerate(paths) if shade and path]
    return HeatMap(title, note, x_name, x_ticks, y_ticks, shades, label(most))


def use_map(uses: Mapping[int, Sequence[float]]) -> HeatMap:
    shares = {layer: [count / (sum(row) or 1) for count in row] for layer, row in uses.items()}
    note = "Each expert's share of its layer's work. A blank cell was never used."
    return heat_map("Expert use", note, shares, x_name="expert", label=percent)
