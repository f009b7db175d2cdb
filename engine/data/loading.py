"""Read data files into a `Dataset`."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pagemoe.chat.messages import Chat
from pagemoe.data import arrow, tables
from pagemoe.data.columns import Columns
from pagemoe.data.dataset import Dataset
from pagemoe.data.encoder import Encoder
from pagemoe.data.examples import ExampleEncoder
from pagemoe.data.files import Kind, kind_of, read_text, strip_blank_ends
from pagemoe.data.json_stream import read_records
from pagemoe.data.notes import FOLDERS_CORRECTED, TABLES_CORRECTED, DataNotes
from pagemoe.data.records import parse_record
from pagemoe.data.sources import Source, find_source
from pagemoe.data.token_file import TokenFile, pack
from pagemoe.pager.errors import PagemoeError

# Records in a file with another name would otherwise be learnt as text, braces and all.
_RECORD_START = re.compile(r'\s*(\[\s*)?\{\s*"(text|messages|conversations|prompt|instruction)"\s*:')


def load_dataset(
    paths: Sequence[Path],
    tokenizer: Any,
    *,
    seq_len: int,
    workdir: Path,
    progress: Callable[[int, int], None] | None = None,
    now: datetime | None = None,
    vocabulary: int | None = None,
    columns: Columns | None = None,
) -> Dataset:
    """Tokenise files, folders and splits into anonymous files in `workdir`. Bad input raises `PagemoeError`.

    `progress` gets the bytes read and the bytes in all. `now` is the time that chat templates see, by default the
    present; pass the same value again to get the same tokens on another day. `vocabulary` is the model's.
    """
    if seq_len < 1:
        raise PagemoeError(f"the sequence length must be 1 or more, not {seq_len}")
    sources = [find_source(Path(path)) for path in paths]
    advance = _counter(sum(file.stat().st_size for source in sources for file in source.files), progress)
    builder = _Builder(tokenizer, seq_len, Path(workdir), now or datetime.now(), vocabulary, columns or Columns({}))
    try:
        for source in sources:
            builder.add_source(source, advance)
        return builder.finish(paths)
    except BaseException:
        builder.store.close()
        raise


def _counter(total: int, progress: Callable[[int, int], None] | None) -> Callable[[int], None]:
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if progress and size:
            progress(min(done, total), total)

    return advance


class _Builder:
    def __init__(
        self, tokenizer: Any, seq_len: int, workdir: Path, now: datetime, vocabulary: int | None, columns: Columns
    ) -> None:
        self._notes, self._columns = DataNotes(), columns
        self._encoder = Encoder(tokenizer, vocabulary)
        self._examples = ExampleEncoder(tokenizer, self._encoder, self._notes, seq_len=seq_len, now=now)
        self._seq_len = seq_len
        pad = tokenizer.pad_token_id
        self._pad_id = self._encoder.eos if pad is None or (vocabulary and pad >= vocabulary) else pad
        self._last_id: int | None = None
        self.store = TokenFile(workdir)

    def add_source(self, source: Source, advance: Callable[[int], None]) -> None:
        if source.left_out:
            self._notes.left_out += source.left_out
            self._notes.corrections.add(FOLDERS_CORRECTED)
        rows = chain.from_iterable(self._rows_of(path, advance) for path in source.files)
        for place, row in islice(rows, source.rows.start, source.rows.stop):
            if isinstance(row, Iterator):
                self._add_document(row)
            else:
                self._add_record(row, place)

    def _rows_of(self, path: Path, advance: Callable[[int], None]) -> Iterator[tuple[str, Any]]:
        """Each record with its place. A text file is one row: an iterator over its pieces."""
        if (kind := kind_of(path)) is Kind.ARCHIVE:
            raise PagemoeError(f"{path} is an archive; unpack it, and give the file or folder")
        if kind is Kind.WORKBOOK:
            raise PagemoeError(f"{path} is a workbook; save its sheet as CSV in UTF-8")
        if kind is Kind.ARROW:
            records = arrow.read_rows(path, advance)
        elif kind is Kind.TABLE:
            self._notes.corrections.add(TABLES_CORRECTED)
            records = tables.read_rows(path, read_text(path, advance), self._columns)
        else:
            pieces = read_text(path, advance)
            head = next(pieces, "")
            if kind is Kind.TEXT and not _RECORD_START.match(head):
                yield str(path), strip_blank_ends(chain([head], pieces))
                return
            records = read_records(path, chain([head], pieces))
        yield from ((f"{path}:{line}", record) for line, record in records)

    def finish(self, paths: Sequence[Path]) -> Dataset:
        dataset = Dataset(
            self.store,
            range(len(self.store.stream)),
            range(len(self.store.bounds)),
            seq_len=self._seq_len,
            pad_id=self._pad_id,
            notes=self._notes,
        )
        if dataset.tokens:
            return dataset
        if self._notes.dropped:
            raise PagemoeError(f"no example has a reply within its first {self._seq_len} tokens; raise --seq-len")
        raise PagemoeError(f"no data in {', '.join(map(str, paths)) or 'an empty list of paths'}; add text or records")

    def _add_record(self, record: Any, place: str) -> None:
        try:
            if not isinstance(record, dict):
                raise PagemoeError('a record must be a JSON object, such as {"text": "..."}')
            parsed = parse_record(self._columns.rename(record))
            example = self._examples.encode(parsed) if isinstance(parsed, Chat) else parsed
        except PagemoeError as error:
            raise PagemoeError(f"{place}: {error}") from None
        if isinstance(example, str):
            self._add_document([example])
        elif len(example.tokens):
            self.store.add_example(example.tokens)
            self._notes.truncated += example.truncated
        else:
            self._notes.dropped += 1

    def _add_document(self, texts: Iterable[str]) -> None:
        """Append BOS, the text and EOS to the stream. Neither is doubled, and a blank document adds nothing."""
        bos, opened = self._encoder.bos, False
        for piece in self._encoder.encode(texts):
            if not len(piece.ids) or (not opened and piece.text.isspace()):
                continue
            if not opened and bos is not None and bos not in (piece.ids[0], self._last_id):
                self.store.stream.append(pack([bos], [0]))
            self.store.stream.append(pack(piece.ids, piece.byte_sizes()))
            self._last_id, opened = int(piece.ids[-1]), True
        if opened and self._last_id != self._encoder.eos:
            self.store.stream.append(pack([self._encoder.eos], [0]))
            self._last_id = self._encoder.eos
