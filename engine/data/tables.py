"""The rows of CSV and TSV files, as spreadsheets save them. A cell is always text."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from pagemoe.data.columns import Columns, layout_of, no_layout
from pagemoe.data.json_stream import MAX_RECORD_CHARS
from pagemoe.pager.errors import PagemoeError

MAX_HEADER_LINE = 50
_DELIMITERS = ",;\t|"


class _Header(NamedTuple):
    above: int  # lines, such as a title or Excel's `sep=;`
    names: list[str]
    dialect: dict[str, Any]


def read_rows(path: Path, pieces: Iterator[str], columns: Columns) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with the line it starts on. An empty cell is None."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    lines = _lines(path, pieces)
    head = list(islice(lines, MAX_HEADER_LINE))
    if not any(line.strip() for line in head):
        return
    above, names, dialect = _find_header(path, head, columns)
    reader = csv.reader(chain(head[above + 1 :], lines), strict=True, **dialect)
    line = above + 2
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise csv.Error(f"the row has {len(cells)} cells and the header {len(names)}")
            if any(cell.strip() for cell in cells) and _names_in(cells) != names:  # joined files repeat the header
                padded = chain(cells, [""] * len(names))
                yield line, {name: cell or None for name, cell in zip(names, padded, strict=False) if name}
            line = above + 2 + reader.line_num
    except csv.Error as error:
        raise PagemoeError(
            f"{path}:{line}: {error}; put a cell that holds {dialect['delimiter']!r}, a quote or a line break "
            "in double quotes, and double the quotes inside it"
        ) from None


def _find_header(path: Path, head: list[str], columns: Columns) -> _Header:
    """The first line that names a layout's fields. That also settles the delimiter."""
    candidates = []
    for above, line in enumerate(head):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": delimiter + " " in line}
            candidates.append(_Header(above, _names_in(next(csv.reader([line], **dialect), [])), dialect))
    for header in candidates:
        if layout_of(columns.rename(dict.fromkeys(header.names))):
            for name in (name for name, count in Counter(header.names).items() if name and count > 1):
                raise PagemoeError(f"{path}:{header.above + 1}: the column {name[:40]!r} appears twice; keep one")
            return header
    names = next((header.names for header in candidates if any(header.names)), [])
    raise PagemoeError(f"{path}: the header {no_layout(names)}; or rename the file to .txt to learn it as prose")


def _names_in(cells: list[str]) -> list[str]:
    """Less the empty cells with which a spreadsheet pads the end of a row."""
    names = [cell.strip().strip("\ufeff").casefold() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _lines(path: Path, pieces: Iterator[str]) -> Iterator[str]:
    parts: list[str] = []
    size = 0
    for part in chain.from_iterable(map(io.StringIO, pieces)):
        parts.append(part)
        if (size := size + len(part)) > MAX_RECORD_CHARS:
            raise PagemoeError(f"{path}: a row is longer than {MAX_RECORD_CHARS:,} characters; split it")
        if part.endswith("\n"):
            yield "".join(parts)
            parts, size = [], 0
    if parts:
        yield "".join(parts)
