"""A command's first seconds, which go to importing torch and transformers."""

import atexit
import gc
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import click

from pagemoe.cli.output import Bars

_MEMORY_OPTIONS = ("device", "resident", "device_memory", "host_memory", "dtype", "remote", "expert_parallel")


def import_libraries(source: str | None = None, options: Mapping[str, Any] | None = None) -> None:
    """Show that something is happening. Given the model that is about to generate, read it meanwhile."""
    if "torch" in sys.modules:
        return
    with Bars() as bars, _without_collecting():
        shown = bars.phase("Starting PyTorch")
        bars.refresh()
        import_module("torch")
        if source is not None and options is not None:
            from pagemoe.memory import head_start

            head_start.begin(source, [options.get(name) for name in _MEMORY_OPTIONS])
            click.get_current_context().call_on_close(head_start.end)
        shown(1, 1)
        bars.phase("Starting transformers")
        import_module("pagemoe.loader.build")


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Imports make a million objects that live for ever. Searching them for garbage takes a fifth of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton's bindings report their objects as leaks
