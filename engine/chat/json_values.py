"""JSON that people and models wrote: what makes it unusable, and what a schema says of a value."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pagemoe.pager.errors import PagemoeError

Json = dict[str, Any]

MAX_DEPTH = 64
TOO_DEEP = f"the record is nested more than {MAX_DEPTH} levels deep; flatten it"
SURROGATE = re.compile("[\ud800-\udfff]")
_KINDS = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MOST_OPTIONS = 256  # references can form a cycle


def find_problem(value: Any, depth: int = 1) -> str | None:
    """What makes a parsed value unusable although it is valid JSON, if anything."""
    if isinstance(value, str):
        if not value.isascii() and (found := SURROGATE.search(value)):
            return f"\\u{ord(found.group()):x} is a lone surrogate, half of a character; complete or remove it"
    elif isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            return TOO_DEEP
        for child in (*value, *value.values()) if isinstance(value, dict) else value:
            if problem := find_problem(child, depth + 1):
                return problem
    return None


def unpack(value: Any, name: str) -> Any:
    """Parse JSON that is stored inside a string."""
    if not isinstance(value, str):
        return value
    try:
        value = json.loads(value)
    except (ValueError, RecursionError):
        raise PagemoeError(f"{name!r} is a string that does not hold valid JSON; it must be JSON") from None
    if problem := find_problem(value):
        raise PagemoeError(problem)
    return value


def dump(value: Any) -> str:
    """As templates print it."""
    return json.dumps(value, ensure_ascii=False)


def present(fields: Json) -> Json:
    """Tables exported as JSON write null for the columns that a row lacks."""
    return {name: value for name, value in fields.items() if value is not None}


def kind_of(value: Any) -> str:
    return _KINDS[type(value)]


class Schema:
    """A view of part of a JSON schema, which may be malformed or missing. It validates nothing."""

    def __init__(self, node: Any, root: Any = None) -> None:
        self.node: Json = node if isinstance(node, dict) else {}
        self.root: Json = self.node if root is None else root

    def options(self) -> Iterator[Json]:
        """This node and those that it stands for, through references and unions."""
        pending = [self.node]
        for _ in range(_MOST_OPTIONS):
            if not pending:
                return
            yield (node := pending.pop(0))
            unions = (node.get(key) for key in ("anyOf", "oneOf", "allOf"))
            others = [option for union in unions if isinstance(union, list) for option in union]
            pending += [other for other in (*others, self._target(node.get("$ref"))) if isinstance(other, dict)]

    @property
    def kinds(self) -> set[str]:
        """The JSON types that it names. Empty if it names none."""
        kinds: list[Any] = []
        for node in self.options():
            declared = node.get("type")
            kinds += declared if isinstance(declared, list) else [declared]
            kinds += map(kind_of, node["enum"]) if isinstance(node.get("enum"), list) else ()
            kinds += [kind_of(node["const"])] if "const" in node else ()
            kinds += ["null"] if node.get("nullable") else ()
        return {kind for kind in kinds if kind in _KINDS.values()}

    @property
    def properties(self) -> dict[str, "Schema"]:
        listed = (node["properties"] for node in self.options() if isinstance(node.get("properties"), dict))
        return {name: Schema(node, self.root) for each in listed for name, node in each.items()}

    @property
    def items(self) -> "Schema":
        return Schema(next((node["items"] for node in self.options() if "items" in node), None), self.root)

    def _target(self, reference: Any) -> Any:
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        node: Any = self.root
        for step in reference.split("/")[1:]:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        return node
