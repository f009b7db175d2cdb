"""The fields that records are read by, and `--columns`, which finds them under other names."""

from collections.abc import Collection, Mapping
from typing import Any

from pagemoe.pager.errors import PagemoeError

# In order of precedence. Many chat data sets also carry a rendered `text`, so that comes last.
LAYOUTS = (("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output"), ("text",))
_OPTIONAL = ("system", "input", "history", "tools", "functions", "chat_template_kwargs")
_FIELDS = (*(name for layout in LAYOUTS for name in layout), *_OPTIONAL)


def layout_of(names: Collection[str]) -> tuple[str, ...] | None:
    return next((layout for layout in LAYOUTS if all(name in names for name in layout)), None)


def no_layout(names: Collection[str]) -> str:
    found = ", ".join(repr(name[:30]) for name in list(names)[:8]) or "no field with a value"
    return (
        f"needs text, messages, conversations, prompt and completion, or instruction and output; found {found}; "
        "name yours with, say, --columns prompt=question,completion=answer"
    )


class Columns:
    """Maps a field to the column that holds it, in any case. A field that is mapped to "" is ignored."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        for field, column in sources.items():
            if column and field not in _FIELDS:
                raise PagemoeError(
                    f"--columns takes FIELD=COLUMN, where FIELD is one of {', '.join(_FIELDS)}; not {field[:40]!r}"
                )
        self._sources = {field: column.casefold() for field, column in sources.items() if column}
        self._hidden = {*self._sources.values(), *(field.casefold() for field in sources if not sources[field])}
        self._unseen = dict(self._sources)

    def rename(self, record: dict[str, Any]) -> dict[str, Any]:
        if not self._hidden:
            return record
        values = {name.casefold(): value for name, value in record.items()}
        mapped = {field: values[column] for field, column in self._sources.items() if column in values}
        self._unseen = {field: column for field, column in self._unseen.items() if field not in mapped}
        # The layout that was asked for wins over one that the record happens to have too.
        asked = [layout for layout in LAYOUTS if mapped.keys() & layout]
        others = {name for layout in LAYOUTS if asked and layout not in asked for name in layout}
        return {name: value for name, value in record.items() if name.casefold() not in self._hidden | others} | mapped

    def check_all_found(self) -> None:
        for field, column in self._unseen.items():
            raise PagemoeError(f"no record has a column {column[:40]!r} to take {field} from; check --columns")
