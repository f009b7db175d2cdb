"""The rows of Parquet and Arrow files, a few at a time, as `datasets` gives them."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pagemoe.chat.json_values import find_problem
from pagemoe.data.json_stream import MAX_RECORD_CHARS
from pagemoe.extras import require
from pagemoe.pager.errors import PagemoeError

_ROWS = 64
_BUFFER_BYTES = 1 << 20
_FILE_MAGIC = b"ARROW1"  # `datasets` saves the stream format, which has none


def read_rows(path: Path, advance: Callable[[int], None]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with its number, from 1. `advance` gets shares of the file's size."""
    require("data", f"reading {path.name}", "datasets")
    import datasets
    import pyarrow

    size, number, done = path.stat().st_size, 0, 0
    try:
        with pyarrow.OSFile(str(path)) as file:
            schema, batches = _open(path, file)
            features = datasets.Features.from_arrow_schema(schema)
            for batch in batches:
                for start in range(0, len(batch), _ROWS):
                    for row in _rows(batch.slice(start, _ROWS), features):
                        number += 1
                        if problem := find_problem(row):
                            raise PagemoeError(f"{path}:{number}: {problem}")
                        yield number, row
                advance(max(0, file.tell() - done))
                done = max(done, file.tell())
    except PagemoeError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, TypeError, KeyError) as error:
        raise PagemoeError(f"cannot read {path}: {str(error)[:200]}; save or copy the file again") from None
    advance(size - done)


def _open(path: Path, file: Any) -> tuple[Any, Iterator[Any]]:
    from pyarrow import ipc, parquet

    if path.suffix.lower() == ".parquet":
        table = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        return table.schema_arrow, table.iter_batches(_ROWS, use_threads=False)
    if file.read_at(len(_FILE_MAGIC), 0) == _FILE_MAGIC:
        whole = ipc.open_file(file)
        return whole.schema, map(whole.get_batch, range(whole.num_record_batches))
    file.seek(0)
    stream = ipc.open_stream(file)
    return stream.schema, iter(stream)


def _rows(batch: Any, features: Any) -> Iterator[dict[str, Any]]:
    for index, row in enumerate(batch.to_pylist()):
        if batch.nbytes > 4 * MAX_RECORD_CHARS and batch.slice(index, 1).nbytes > 4 * MAX_RECORD_CHARS:
            raise ValueError(f"a row is longer than {MAX_RECORD_CHARS:,} characters")
        yield _decoded(row, features)


def _decoded(value: Any, feature: Any) -> Any:
    """JSON values. `datasets` keeps objects whose keys vary as strings of JSON; its own decoder would open pictures."""
    if isinstance(value, dict):
        known = feature if isinstance(feature, dict) else {}
        return {name: _decoded(item, known.get(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_decoded(item, getattr(feature, "feature", None)) for item in value]
    if isinstance(value, str):
        return json.loads(value) if type(feature).__name__ == "Json" else value
    if value is None or isinstance(value, bytes | bool | int | float):
        return value
    return str(value)  # a date or a decimal
