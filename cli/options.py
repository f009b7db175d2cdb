"""Options that several commands share."""

import functools
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from pagemoe.options import DTYPES, METHODS, MOMENT_DTYPES, OPTIMIZERS, Recipe, SamplingParams, lora_targets
from pagemoe.remote.settings import TOKEN_VARIABLE, Address

Function = Callable[..., Any]
COUNT, NUMBER = click.IntRange(min=1), click.FloatRange(min=0)
SEED = click.IntRange(0, 2**63 - 1)
_LISTS = ("--data", "--val-data")
_DATA_HELP = "Text, JSON, CSV, Parquet or Arrow files, folders of them, or owner/name:SPLIT on the hub."

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object as the last line of stdout.")


class _Path(click.Path):
    """Expands `~`, which a shell leaves alone in `--out=~/run`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(os.path.expanduser(value), param, ctx)  # noqa: PTH111  # Path's raises on `~unknown`


PATH = _Path(path_type=Path)


class Text(click.ParamType):
    """Recovers UTF-8 that Python read under an ASCII locale."""

    name = "text"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not any("\ud800" <= character <= "\udfff" for character in value):
            return value
        try:
            return os.fsencode(value).decode("utf-8")
        except UnicodeError:
            self.fail("it is not valid UTF-8.", param, ctx)


class ListCommand(click.Command):
    """Lets `--data a b` mean `--data a --data b`, so that a shell glob works."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spelled: list[str] = []
        flag = None
        for word in args:
            if word.startswith("-"):
                flag = word if word in _LISTS else None
            elif flag and spelled[-1] != flag:
                spelled.append(flag)
            spelled.append(word)
        return super().parse_args(ctx, spelled)


def data_option(*, required: bool = True, help: str = _DATA_HELP) -> Function:
    return click.option("--data", type=PATH, multiple=True, required=required, metavar="PATH...", help=help)


def _columns(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for pair in (pair for value in values for pair in value.split(",")):
        field, equals, column = (part.strip() for part in pair.partition("="))
        if not (field and equals) or field in columns:
            raise click.BadParameter(f"give each field once, as in prompt=question,completion=answer, not {pair!r}.")
        columns[field] = column
    return columns


columns_option = click.option(
    "--columns",
    type=Text(),
    multiple=True,
    metavar="FIELD=COLUMN,...",
    callback=_columns,
    help="The columns that hold a record's fields, such as prompt=question,completion=answer. FIELD= ignores one.",
)


class _Targets(click.ParamType):
    name = "targets"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return ",".join(lora_targets(value))


def field_option(config: type, name: str, kind: Any, help: str) -> Function:
    """An option whose default is that of a dataclass field."""
    default = getattr(config, name)
    details = {"is_flag": True} if kind is bool else {"type": kind}
    return click.option("--" + name.replace("_", "-"), default=default, help=help, **details)


def take_given(config: type, values: dict[str, Any]) -> dict[str, Any]:
    """Remove the fields of `config` from `values`, and return those that the user typed or put in a file."""
    source = click.get_current_context().get_parameter_source
    taken = {field.name: values.pop(field.name) for field in fields(config) if field.name in values}
    return {name: value for name, value in taken.items() if source(name) is not click.core.ParameterSource.DEFAULT}


def combined(*options: Function) -> Function:
    return lambda function: functools.reduce(lambda inner, option: option(inner), reversed(options), function)


def spin_briefly() -> None:
    """Call before torch is imported, in a process that waits on the network between products.

    OpenMP's idle threads otherwise spin for milliseconds, on the cores that gRPC's threads need.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")


def _remote(ctx: click.Context, param: click.Parameter, addresses: tuple[str, ...]) -> tuple[str, ...]:
    for address in addresses:
        Address.parse(address)
        spin_briefly()
    return addresses


revision_option = click.option("--revision", metavar="REV", help="A branch, tag or commit of a SOURCE on the hub.")
local_model_options = combined(
    click.argument("source"),
    revision_option,
    click.option("--with-adapter", "adapter", metavar="PATH", help="A PEFT adapter to apply: a folder or a hub id."),
    click.option("--device", default="auto", help="auto, cpu, cuda or cuda:N."),
    click.option("--resident", metavar="N|P%", help="Experts on the device. By default, as many as fit."),
    click.option(
        "--device-memory", metavar="SIZE", help="Budget for the device, such as 8GiB. By default, what is free."
    ),
    click.option("--host-memory", metavar="SIZE", help="Budget for the process's RAM. By default, what is free."),
    click.option("--max-context", type=COUNT, help="Tokens of KV cache to plan for."),
    click.option("--workdir", type=PATH, help="Where pages spill. By default, the user's cache folder."),
    click.option("--dtype", type=click.Choice(DTYPES), default="auto", help="Of the weights in memory."),
)
model_options = combined(
    local_model_options,
    click.option(
        "--remote",
        multiple=True,
        metavar="HOST:PORT",
        callback=_remote,
        help=f"An expert server to use; repeat for more. Its token is read from {TOKEN_VARIABLE}.",
    ),
)

_sampling = functools.partial(field_option, SamplingParams)
sampling_options = combined(
    _sampling("temperature", NUMBER, "0 is greedy. By default, sampling follows the model's generation config."),
    _sampling("top_k", click.IntRange(min=0), "Sample among this many tokens; 0 means all."),
    _sampling(
        "top_p", click.FloatRange(0, 1, min_open=True), "Sample among the tokens that hold this much probability."
    ),
    _sampling("repetition_penalty", click.FloatRange(min=0, min_open=True), "Above 1, makes repeats less likely."),
    _sampling("seed", SEED, "Makes sampling repeatable."),
)

recipe_option = functools.partial(field_option, Recipe)

# The part of a recipe that decides how much memory and disk it needs.
sizing_options = combined(
    recipe_option("trainable", click.Choice(METHODS), "Everything, experts with their routers, or adapters."),
    recipe_option("experts_top", COUNT, "Train only this many experts per layer: those the data uses most."),
    recipe_option("lora_rank", click.IntRange(1, 4096), "Rank of the adapters."),
    recipe_option("lora_targets", _Targets(), "What gets adapters: attention, experts, shared, dense, or all."),
    recipe_option("batch_size", COUNT, "Sequences in one optimiser step."),
    recipe_option("seq_len", COUNT, "Tokens in a sequence."),
    recipe_option("grad_accum", COUNT, "Micro-batches that a step is split into."),
    recipe_option("optimizer", click.Choice(OPTIMIZERS), "Adafactor's state is tiny."),
    recipe_option("moment_dtype", click.Choice(MOMENT_DTYPES), "Of AdamW's moments."),
    recipe_option("master_weights", bool, "Keep fp32 copies of bf16 weights instead of rounding stochastically."),
    recipe_option("step_in_backward", bool, "Step each expert as its backward ends, and write no gradients."),
    recipe_option("offload_activations", bool, "With a GPU, keep each layer's input in host memory until backward."),
)
