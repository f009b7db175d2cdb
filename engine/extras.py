"""Optional dependencies."""

from importlib.util import find_spec

from pagemoe.pager.errors import PagemoeError


def missing(extra: str, purpose: str, what: str) -> str:
    return f"{purpose} needs {what}; in your clone of pagemoe, run: pip install '.[{extra}]'"


def require(extra: str, purpose: str, *modules: str) -> None:
    """Name the extra that installs a missing module. Nothing is imported, so this is quick."""
    for module in modules:
        if find_spec(module) is None:
            raise PagemoeError(missing(extra, purpose, module))
