"""The `pagemoe` command: lazy subcommands, and one-line errors."""

import copy
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

import click

from pagemoe.cli.advice import with_continuing_command, with_fitting_command
from pagemoe.kernels.cores import cores
from pagemoe.memory import heap
from pagemoe.pager.errors import CorrectedData, PagemoeError, PlanError

_COMMANDS = (
    "demo",
    "create",
    "plan",
    "build",
    "generate",
    "chat",
    "serve",
    "train",
    "eval",
    "export",
    "verify",
    "doctor",
    "report",
    "serve-experts",
)
_START_THEMSELVES = ("serve", "serve-experts", "report")  # they have quick checks first, or need no model
# oneDNN keeps a kernel for every matrix shape it has seen, by default 1,024 of about 1 MiB each.
_ENVIRONMENT = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "128"}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command = copy.copy(import_module(f"pagemoe.cli.{cmd_name.replace('-', '_')}").command)
        if cmd_name not in _START_THEMSELVES:
            command.callback = partial(_after_imports, command.callback, generates=cmd_name in ("generate", "chat"))
        return command


def _after_imports(callback: Callable[..., object], /, *, generates: bool, **options: Any) -> object:
    from pagemoe.cli.start import import_libraries

    import_libraries(options["source"] if generates else None, options)
    return callback(**options)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="pagemoe")
def cli() -> None:
    """Run and fine-tune Mixture-of-Experts models that do not fit in memory."""


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if "torch" not in sys.modules:
        cores().keep_torch_to_quota()
        heap.is_all_ours = True
        warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a model's text is Unicode, whatever the code page
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    try:
        sys.exit(cli.main(arguments, prog_name="pagemoe", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.UsageError as error:
        _fail(f"{error.format_message()} See `{error.ctx.command_path if error.ctx else 'pagemoe'} --help`.", 2)
    except click.Abort:
        _fail("interrupted", 130)
    except PlanError as error:
        _fail(with_fitting_command(error, arguments))
    except CorrectedData as error:
        _fail(with_continuing_command(error, arguments))
    except PagemoeError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not any(
            s in str(error) for s in ("out of memory", "allocate memory")
        ):
            raise
        _fail("out of memory; lower --resident, --device-memory or --host-memory, or use a smaller batch")


def _fail(message: str, status: int = 1) -> NoReturn:
    one_line = " ".join(part.strip() for part in message.splitlines())
    click.echo("error: " + "".join(c if c.isprintable() else repr(c)[1:-1] for c in one_line), err=True)
    sys.exit(status)
