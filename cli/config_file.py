"""`--config`: a command's options from a YAML or TOML file."""

import difflib
import tomllib
from pathlib import Path
from typing import Any

import click

from pagemoe.cli.options import PATH
from pagemoe.pager.errors import PagemoeError

MAX_BYTES = 1 << 20
_UNSET = ("", "~", "null")


def _read(path: Path) -> Any:
    import yaml

    class Loader(yaml.BaseLoader):
        """Leaves every value as text for click to read, so `1e-4` is a number and `no` can be a path."""

        def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
            mapping = super().construct_mapping(node, deep)
            if len(mapping) < len(node.value):
                raise ValueError("an option appears twice")
            return mapping

    if path.suffix.lower() not in (".yaml", ".yml", ".toml"):
        raise PagemoeError(f"--config takes a .yaml, .yml or .toml file, not {path}")
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise PagemoeError(f"{path} is larger than {MAX_BYTES:,} bytes, so it is no list of options")
    try:
        if path.suffix.lower() == ".toml":
            return tomllib.loads(content.decode("utf-8-sig"))
        return yaml.load(content, Loader) or {}
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise PagemoeError(f"cannot read {path}: {str(error)[:300]}") from None


def _set_defaults(ctx: click.Context, own: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    if not isinstance(given := _read(path), dict):
        raise PagemoeError(f"{path} must map the names of options to values, such as `lr: 1e-4`")
    known = {flag.lstrip("-"): each for each in ctx.command.params if each is not own for flag in each.opts}
    defaults: dict[str, Any] = {}
    for key, value in given.items():
        if (parameter := known.get(flag := key.strip("- ").lower().replace("_", "-"))) is None:
            near = "".join(f"; did you mean {name}?" for name in difflib.get_close_matches(flag[:60], known, 1))
            raise PagemoeError(f"{path}: `{ctx.command_path}` has no option {key[:60]!r}{near}")
        values = value if parameter.multiple and isinstance(value, list) else [value]
        if any(isinstance(each, list | dict) for each in values):
            raise PagemoeError(f"{path}: {key} takes {'a list of values' if parameter.multiple else 'one value'}")
        if parameter.name in defaults:
            raise PagemoeError(f"{path}: {flag} appears twice; keep one")
        if words := [str(each) for each in values if each not in _UNSET]:
            defaults[str(parameter.name)] = words if parameter.multiple else words[0]
    ctx.default_map = defaults


config_option = click.option(
    "--config",
    type=PATH,
    metavar="FILE",
    is_eager=True,
    expose_value=False,
    callback=_set_defaults,
    help="A YAML or TOML file of these options, by their names. The command line wins.",
)
