"""Finding the library that is calling a model, where it offers no hook."""

import sys
from collections.abc import Container, Iterator
from types import FrameType
from typing import Any


def callers(module: str, kind: str, methods: Container[str]) -> Iterator[dict[str, Any]]:
    """The local variables of each running call of one of `methods` on a `module.kind`, the innermost first."""
    owner = getattr(sys.modules.get(module), kind, None)
    frame: FrameType | None = sys._getframe(1) if owner is not None else None
    while frame is not None and owner is not None:
        if frame.f_code.co_name in methods and isinstance(frame.f_locals.get("self"), owner):
            yield frame.f_locals
        frame = frame.f_back
