"""Running a command under torchrun."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pagemoe.cli.options import COUNT, field_option
from pagemoe.cli.output import report_pager
from pagemoe.options import Parallelism
from pagemoe.pager.errors import PagemoeError

if TYPE_CHECKING:
    from pagemoe.experts.parallel import ParallelContext

expert_parallel_option = field_option(
    Parallelism, "expert_parallel", COUNT, "Under torchrun: ranks that divide each layer's experts."
)
lanes_option = field_option(
    Parallelism, "lanes", COUNT, "Under torchrun: ranks that hold the same tokens and split the routed work."
)
zero_stage_option = field_option(
    Parallelism, "zero_stage", click.IntRange(0, 2), "Under torchrun: 1 shards the trunk's state, 2 its gradients too."
)
timeout_option = click.option(
    "--rank-timeout",
    type=click.FloatRange(0, 1e6, min_open=True, max_open=True),
    default=Parallelism.timeout,
    metavar="SECONDS",
    help="Under torchrun: how long to wait for a silent rank.",
)


@contextmanager
def joined(options: dict[str, Any]) -> Iterator["ParallelContext"]:
    """Take these options out of `options`, and join the other ranks if there are any. Only rank 0 then prints."""
    from pagemoe.experts.parallel import ALONE

    widths = {name: options.pop(name) for name in ("expert_parallel", "lanes", "zero_stage") if name in options}
    settings = Parallelism(**widths, timeout=options.pop("rank_timeout"))
    if "RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        settings.check_divides(1)
        yield ALONE
        return
    import torch

    from pagemoe.distributed.ranks import Ranks, start_process_group
    from pagemoe.memory.machine import resolve_device

    device = resolve_device(options["device"])
    with ExitStack() as stack:
        if start_process_group(device, settings.timeout):
            stack.callback(torch.distributed.destroy_process_group)
        ranks = Ranks(settings, device)
        if not ranks.leads:
            silence = stack.enter_context(Path(os.devnull).open("w", encoding="utf-8"))
            stack.enter_context(redirect_stdout(silence))
            stack.enter_context(redirect_stderr(silence))
        yield ranks


def report_ranks(pager: Any) -> dict[str, Any]:
    """As `report_pager`. With several ranks, the keys are rank 0's, and `ranks` has everybody's."""
    report = report_pager(pager)
    if pager.parallel.size == 1:
        return report
    return report | {"ranks": pager.parallel.gather(report | {"bytes_written": pager.stats().bytes_written})}


def refuse_on_ranks(parallel: "ParallelContext", flag: str, value: object) -> None:
    if value and parallel.size > 1:
        raise PagemoeError(f"{flag} follows a single pager, so use it without torchrun")
