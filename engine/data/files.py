"""Find data files and decode them piece by piece, whatever their compression, encoding and line ends."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator
from enum import Enum, auto
from pathlib import Path
from typing import IO, cast

from fsspec.compression import compr

from pagemoe.extras import missing
from pagemoe.pager.errors import PagemoeError

READ_CHARS = 1 << 16
MAX_FOLDER_DEPTH = 64
MAX_EXPANSION = 1000  # of a compressed file, once it has given `_ANY_EXPANSION` characters

_ANY_EXPANSION = 1 << 24
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_HEAD_BYTES = 1 << 16
_BLANKS = " \t\n"
_MAX_HELD_BLANKS = 1 << 16
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f\ufffd]")
# Undecodable bytes become a surrogate, which no decoded text holds, so that their line can be counted.
codecs.register_error("pagemoe.mark", lambda error: ("\ud800", cast(UnicodeDecodeError, error).end))
_NOT_TEXT = re.compile("[\0\ud800]")
_UNDECODABLE = "not UTF-8 or UTF-16 text; save it as UTF-8, or leave it out if it is binary"
_NUL = "found a NUL character; remove it, or leave the file out if it is binary"


class Kind(Enum):
    TEXT = auto()
    JSON = auto()
    TABLE = auto()
    ARROW = auto()
    ARCHIVE = auto()
    WORKBOOK = auto()


_KINDS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), Kind.JSON),
    **dict.fromkeys((".csv", ".tsv"), Kind.TABLE),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), Kind.ARROW),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar"), Kind.ARCHIVE),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), Kind.WORKBOOK),
}


def kind_of(path: Path) -> Kind:
    """By the file's name, less the suffix of its compression."""
    inner = Path(path.stem) if path.suffix.lower() in _COMPRESSIONS else path
    kind = _KINDS.get(inner.suffix.lower(), Kind.TEXT)
    return Kind.ARCHIVE if kind is Kind.ARROW and inner is not path else kind  # Arrow's readers must seek


def walk(path: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    """A folder stands for its visible files, sorted by name."""
    if path.is_file():
        yield path
    elif not path.exists():
        raise PagemoeError(f"{path} does not exist; check the data path")
    elif not path.is_dir():
        raise PagemoeError(f"{path} is a pipe or a device; save the data to a file first")
    elif len(parents) >= MAX_FOLDER_DEPTH:
        raise PagemoeError(f"{path} is more than {MAX_FOLDER_DEPTH} folders deep; move the data up")
    elif (real := path.resolve()) not in parents:  # a link back to a parent adds nothing
        for name in sorted(child.name for child in path.iterdir() if not child.name.startswith(".")):
            yield from walk(path / name, (*parents, real))


def read_text(path: Path, advance: Callable[[int], None]) -> Iterator[str]:
    """The file's text in non-empty pieces, with LF line ends and no BOM. `advance` gets each read's size."""
    line, done, chars, started = 1, 0, 0, False
    try:
        with path.open("rb") as raw, _decoded(path, raw) as file:
            while text := file.read(READ_CHARS):
                if found := _NOT_TEXT.search(text):
                    line += text.count("\n", 0, found.start())
                    raise PagemoeError(f"{path}:{line}: " + (_NUL if found[0] == "\0" else _UNDECODABLE))
                advance(raw.tell() - done)
                line, done, chars = line + text.count("\n"), raw.tell(), chars + len(text)
                if chars > max(_ANY_EXPANSION, MAX_EXPANSION * done):
                    raise PagemoeError(f"{path} expands more than {MAX_EXPANSION:,} times; unpack it yourself")
                if text := text if started else text.lstrip("\ufeff"):
                    started = True
                    yield text
            advance(raw.tell() - done)
    except PagemoeError:
        raise
    except Exception as error:  # each decompressor has an error of its own
        reason = getattr(error, "strerror", None) or error
        raise PagemoeError(f"cannot read {path}: {reason}; check the file and its permissions") from None


def _decoded(path: Path, raw: IO[bytes]) -> io.TextIOWrapper:
    if (compression := _COMPRESSIONS.get(path.suffix.lower())) not in compr:
        raise PagemoeError(missing("data", f"reading {path.name}", "a decompressor"))
    content = compr[compression](raw, mode="rb")
    encoding = _encoding(content.read(_HEAD_BYTES))
    content.seek(0)
    return io.TextIOWrapper(content, encoding, "pagemoe.mark")


def _encoding(head: bytes) -> str:
    """With no BOM, `detect_encoding` holds only for text that opens with ASCII, so UTF-16 is judged here."""
    if (name := json.detect_encoding(head)) in ("utf-16", "utf-32") or b"\0" not in head:
        return name
    # Text holds no NUL, so this is UTF-16 or binary. Only the right byte order shows spaces and ASCII.
    blanks, ascii_share, name = max((*_legibility(head, name), name) for name in ("utf-16-le", "utf-16-be"))
    stray_nul = not _CONTROL.search(_decode_head(head.replace(b"\0", b""), "utf-8"))
    return name if ascii_share >= 0.5 or (blanks and not stray_nul) else "utf-8"


def _legibility(head: bytes, encoding: str) -> tuple[int, float]:
    """The number of spaces and line ends, and the share of ASCII, when `head` is read in this encoding."""
    text = _decode_head(head, encoding)
    if not text or len(_CONTROL.findall(text)) > len(text) // 100:
        return 0, 0.0
    return sum(map(text.count, " \r\n")), len(text.encode("ascii", "ignore")) / len(text)


def _decode_head(head: bytes, encoding: str) -> str:
    return codecs.getincrementaldecoder(encoding)("replace").decode(head)


def strip_blank_ends(pieces: Iterator[str]) -> Iterator[str]:
    """Drop the blank lines that open a file and the blanks that close it, which editors add and remove at will."""
    held, started = "", False
    for piece in pieces:
        text = held + piece
        if not started:
            indent = len(text) - len(text.lstrip(_BLANKS))
            text = text[text.rfind("\n", 0, indent) + 1 :]
        keep = max(len(text.rstrip(_BLANKS)), len(text) - _MAX_HELD_BLANKS)
        held = text[keep:]
        if keep:
            started = True
            yield text[:keep]
