"""`pagemoe eval`."""

import math
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pagemoe.cli.options import (
    COUNT,
    ListCommand,
    columns_option,
    data_option,
    json_option,
    model_options,
    recipe_option,
)
from pagemoe.cli.output import Bars, result, warn_of_cuts
from pagemoe.cli.ranks import expert_parallel_option, joined, lanes_option, report_ranks, timeout_option
from pagemoe.pager.errors import NOT_FINITE, PagemoeError

if TYPE_CHECKING:
    from pagemoe.experts.parallel import ParallelContext
    from pagemoe.training.evaluation import Evaluation


@click.command("eval", cls=ListCommand)
@data_option()
@columns_option
@recipe_option("seq_len", COUNT, "Tokens in a sequence.")
@recipe_option("batch_size", COUNT, "Sequences in one pass. They share expert reads.")
@expert_parallel_option
@lanes_option
@timeout_option
@model_options
@json_option
def command(source: str, data: tuple[Path, ...], seq_len: int, batch_size: int, as_json: bool, **options: Any) -> None:
    """Measure a model's loss on data."""
    with joined(options) as parallel:
        found, pager = _measure(source, data, seq_len, batch_size, parallel, options)
        if not math.isfinite(found.loss):
            raise PagemoeError(NOT_FINITE)
        text = (
            f"loss {found.loss:.4f}, perplexity {found.perplexity:.2f}, "
            f"{found.bits_per_byte:.3f} bits per byte, over {found.tokens} tokens"
        )
        result(vars(found) | report_ranks(pager), text, as_json=as_json)


def _measure(
    source: str,
    data: tuple[Path, ...],
    seq_len: int,
    batch_size: int,
    parallel: "ParallelContext",
    options: dict[str, Any],
) -> tuple["Evaluation", Any]:
    from pagemoe.data import load_dataset
    from pagemoe.data.columns import Columns
    from pagemoe.loader.build import ModelLoader
    from pagemoe.memory.needs import Workload
    from pagemoe.memory.plan import halvings
    from pagemoe.training.evaluation import evaluate

    def workload(rows: int) -> Workload:
        own = -(-rows // parallel.data_size)
        return Workload(tokens=own * seq_len, rows=own, scoring=True)

    columns = Columns(options.pop("columns"))
    now = datetime.fromisoformat(parallel.gather(datetime.now().isoformat())[0])  # chat templates may print it
    with Bars() as bars, ExitStack() as stack:
        with parallel.together():
            loader = ModelLoader(source, trainable=None, **options)
            parallel.place(loader.pager)
            tokenizer, workdir = loader.source.tokenizer(), loader.pager.cache.workdir()
            reading = bars.phase("Reading data")
            vocabulary = loader.pager.cache.planner.trunk.vocabulary
            dataset = load_dataset(
                data,
                tokenizer,
                seq_len=seq_len,
                workdir=workdir,
                progress=reading,
                now=now,
                vocabulary=vocabulary,
                columns=columns,
            )
            columns.check_all_found()
            warn_of_cuts(stack.enter_context(dataset), bars.note)
            smaller = [({"batch_size": rows}, workload(rows)) for rows in halvings(batch_size)]
            model = loader.build(workload(batch_size), smaller)
        parallel.agree({"SOURCE": loader.source.fingerprint()})
        parallel.agree({"--data": dataset.fingerprint, "--seq-len": seq_len, "--batch-size": batch_size})
        parallel.adopt(model)
        return evaluate(model, dataset, batch_size, bars.phase("Evaluating")), model.pager
