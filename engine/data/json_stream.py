"""Stream the records of JSONL or JSON: top-level values, or the items of top-level arrays.

The standard parser does the parsing. Streaming libraries such as ijson refuse NaN, which Python writes, and the BOMs
of joined files, and they give no line numbers.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pagemoe.chat.json_values import TOO_DEEP, find_problem
from pagemoe.pager.errors import PagemoeError

MAX_RECORD_CHARS = 32_000_000

_BLANK = re.compile(r"[\s\ufeff]+")  # files joined with `cat` keep their BOMs
_LONGEST_LITERAL = 16  # a literal or an escape that is cut short fails this close to the cut
_TOO_LONG = f"the record is longer than {MAX_RECORD_CHARS:,} characters; split it, or put long text in a text file"


def read_records(path: Path, pieces: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Each record with the line it starts on. Holds one record in memory at a time."""
    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
    text, at, line = "", 0, 1
    in_array = needs_comma = ended = False
    while at < len(text) or not ended:
        end = at + 1
        if blank := _BLANK.match(text, at):
            end = blank.end()
        elif text.startswith("]" if in_array else "[", at):
            in_array, needs_comma = not in_array, False
        elif needs_comma and at < len(text):
            if text[at] != ",":
                raise PagemoeError(f"{path}:{line}: not valid JSON; put a comma between the records of an array")
            needs_comma = False
        elif parsed := _parse(decoder, text, at, path, line, ended):
            record, end = parsed
            needs_comma = in_array
            yield line, record
        else:
            # Doubling the unread text keeps it linear to parse a long record again and again.
            more = _take(pieces, min(len(text) - at, MAX_RECORD_CHARS - (len(text) - at)))
            text, at, end, ended = text[at:] + more, 0, 0, not more
        line, at = line + text.count("\n", at, end), end
    if in_array:
        raise PagemoeError(f"{path}:{line}: the file ends inside an array; add the missing ] or copy the file again")


def _parse(decoder: json.JSONDecoder, text: str, at: int, path: Path, line: int, ended: bool) -> tuple[Any, int] | None:
    """The record at `at` and its end, or None if the parser may only have run out of text."""
    try:
        record, end = decoder.raw_decode(text, at)
        if not (problem := _TOO_LONG if end - at > MAX_RECORD_CHARS else find_problem(record)):
            return record, end
    except json.JSONDecodeError as error:
        cut_short = error.msg.startswith("Unterminated") or error.pos >= len(text) - _LONGEST_LITERAL
        if cut_short and len(text) - at > MAX_RECORD_CHARS:
            problem = _TOO_LONG
        elif cut_short and not ended:
            return None
        else:
            near, its_line = text[error.pos : error.pos + 20], line + text.count("\n", at, error.pos)
            place = f"line {its_line}, before {near!r}" if near else "the end of the file"
            problem = f"not valid JSON ({error.msg.removesuffix(' at')} at {place}); fix the record"
    except RecursionError:
        problem = TOO_DEEP
    except PagemoeError as error:
        problem = str(error)
    except ValueError:
        problem = "a number has too many digits; write it as a string"
    raise PagemoeError(f"{path}:{line}: {problem}")


def _take(pieces: Iterator[str], count: int) -> str:
    """The next pieces, up to the first that brings them to more than `count` characters."""
    parts = []
    while count >= 0 and (piece := next(pieces, "")):
        parts.append(piece)
        count -= len(piece)
    return "".join(parts)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise PagemoeError(f"the field {key[:40]!r} appears twice; keep one")
    return fields
