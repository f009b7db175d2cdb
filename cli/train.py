"""`pagemoe train`."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pagemoe.cli.config_file import config_option
from pagemoe.cli.options import (
    COUNT,
    NUMBER,
    PATH,
    SEED,
    ListCommand,
    columns_option,
    data_option,
    json_option,
    model_options,
    recipe_option,
    sizing_options,
    take_given,
)
from pagemoe.cli.output import Bars, result, warn_of_cuts
from pagemoe.cli.ranks import (
    expert_parallel_option,
    joined,
    lanes_option,
    report_ranks,
    timeout_option,
    zero_stage_option,
)
from pagemoe.cli.signals import stopping_on_signals
from pagemoe.options import DASHBOARDS, SCHEDULES, Recipe
from pagemoe.units import format_size

if TYPE_CHECKING:
    from pagemoe.training.loop import Loop, Summary
    from pagemoe.training.setup import TrainingRequest, TrainingSetup


@click.command("train", cls=ListCommand)
@config_option
@data_option()
@columns_option
@click.option("--out", type=PATH, required=True, metavar="RUN", help="The run folder to write.")
@click.option("--resume", is_flag=True, help="Continue from the last save in --out, if there is one.")
@recipe_option("steps", COUNT, "Optimiser steps. By default, one pass over the data.")
@click.option(
    "--epochs", type=click.FloatRange(0, 1e6, min_open=True), help="Passes over the data, in place of --steps."
)
@click.option("--dry-run", is_flag=True, help="Show what would train and one example, then stop. Writes nothing.")
@sizing_options
@recipe_option("lora_alpha", NUMBER, "Adapters are scaled by alpha / rank.")
@recipe_option("lr", NUMBER, "Peak learning rate. By default, chosen from the model's width and the method.")
@recipe_option("trunk_lr_factor", NUMBER, "Multiplies the learning rate outside the experts.")
@recipe_option("schedule", click.Choice(SCHEDULES), "Decay after warm-up, to a tenth of the peak.")
@recipe_option("warmup_steps", click.IntRange(min=0), "By default, 5% of the steps and at most 100.")
@recipe_option("weight_decay", NUMBER, "Decoupled weight decay.")
@recipe_option("max_grad_norm", NUMBER, "Clip the global gradient norm to this; 0 turns clipping off.")
@recipe_option(
    "balance_coef", NUMBER, "Weight of the load-balancing loss. By default, the model's own if it is gentle."
)
@recipe_option("z_coef", NUMBER, "Weight of the router's z loss, which keeps its logits small.")
@recipe_option("val_split", click.FloatRange(0, 1, max_open=True), "Hold out this share, from the end of the data.")
@click.option("--val-data", type=PATH, multiple=True, metavar="PATH...", help="Held-out data, in place of a split.")
@click.option("--eval-every", type=COUNT, help="Steps between evaluations. By default, only at the start and the end.")
@click.option("--keep-best", is_flag=True, help="Also keep the step with the lowest held-out loss, in RUN/best.")
@click.option("--log-to", type=click.Choice(DASHBOARDS), multiple=True, help="Send the metrics there too.")
@click.option("--save-every", type=COUNT, default=500, help="Steps between saves. The last step is always saved.")
@recipe_option("seed", SEED, "Of the data order, adapters, dropout and rounding.")
@expert_parallel_option
@lanes_option
@zero_stage_option
@timeout_option
@model_options
@json_option
def command(source: str, eval_every: int | None, dry_run: bool, as_json: bool, **options: Any) -> int:
    """Fine-tune a model into a run folder. Ctrl-C saves and exits."""
    from pagemoe.training.setup import TrainingRequest

    _choose_length(options)
    names = ("data", "val_data", "columns", "out", "epochs", "save_every", "keep_best", "log_to", "resume")
    own, settings = {name: options.pop(name) for name in names}, take_given(Recipe, options)
    settings = {name: value for name, value in settings.items() if value is not None}
    with joined(options) as parallel:
        request = TrainingRequest(source=source, settings=settings, model_options=options, parallel=parallel, **own)
        if dry_run:
            result(_preview(request), None, as_json=as_json)
            return 0
        loop, summary, status = run(request, eval_every=eval_every)
        result(vars(summary) | report_ranks(loop.model.pager), describe(summary, request.out), as_json=as_json)
    return status


def _choose_length(options: dict[str, Any]) -> None:
    """One of --steps and --epochs on the command line replaces the other in a --config file."""
    if options["steps"] is None or options["epochs"] is None:
        return
    source = click.get_current_context().get_parameter_source
    if source("steps") is source("epochs"):
        raise click.UsageError("Give either --steps or --epochs, not both.")
    options["steps" if source("steps") is click.core.ParameterSource.DEFAULT_MAP else "epochs"] = None


def _preview(request: "TrainingRequest") -> dict[str, Any]:
    from pagemoe.training.setup import TrainingSetup

    with Bars() as bars:
        setup = TrainingSetup(request, bars.phase)
    trainable, total = setup.parameters()
    _announce(setup, click.echo, bars.note)
    return {
        "trainable_parameters": trainable,
        "parameters": total,
        "steps": setup.steps_left,
        "example": setup.example(),
    }


def run(request: "TrainingRequest", *, eval_every: int | None = None) -> tuple["Loop", "Summary", int]:
    """Train with progress on stderr. The number is the exit status."""
    from pagemoe.training.loop import Loop
    from pagemoe.training.setup import TrainingSetup

    with Bars() as bars:
        setup = TrainingSetup(request, bars.phase)
        loop = Loop(setup, bars.phase, eval_every=eval_every)
        _announce(setup, bars.note, bars.note)  # after loading, so that a refusal is the only line
        advance = bars.phase("Training", loop.trainer.steps)

        def on_evaluation(step: int, loss: float, best: bool) -> None:
            bars.note(f"Step {step}: held-out loss {loss:.4f}" + ", the best so far" * best)

        def on_step(record: dict[str, Any]) -> None:
            if record["skipped"]:
                bars.note(f"warning: skipped a batch after step {record['step']}: its gradient was not finite")
                return
            hits = record["hits"] / max(1, record["hits"] + record["misses"])
            detail = (
                f"step {record['step']}, loss {record['loss']:.3f}, {record['tokens'] / record['seconds']:.0f} tok/s"
            )
            advance(record["step"], setup.recipe.steps, f"{detail}, {hits:.0%} hits")

        with closing(loop), stopping_on_signals(loop) as caught:
            summary = loop.run(on_step, on_evaluation)
    return loop, summary, 128 + caught[0] if caught else 0


def describe(summary: "Summary", out: Path) -> str:
    from pagemoe.training.best import BEST_FOLDER

    parts = [f"Saved step {summary.step} in {out}"]
    if summary.loss is not None:
        parts.append(f"loss {summary.loss:.4f}")
    if summary.val_loss is not None:
        before = "" if summary.initial_val_loss is None else f" (from {summary.initial_val_loss:.4f})"
        parts.append(f"held-out loss {summary.val_loss:.4f}{before}")
    if summary.best_step is not None:
        parts.append(f"best {summary.best_val_loss:.4f} at step {summary.best_step}, in {out / BEST_FOLDER}")
    return ", ".join(parts) + ("; add --resume to continue" if summary.interrupted else "")


def _announce(setup: "TrainingSetup", say: Callable[[str], None], warn: Callable[[str], None]) -> None:
    recipe, cost = setup.recipe, setup.cost
    warn_of_cuts(setup.data, warn)
    say(
        f"{'Resuming' if setup.saved else 'Training'} {recipe.trainable} with {recipe.optimizer} at lr {recipe.lr:g}: "
        f"{setup.steps_left} steps of {recipe.batch_size} sequences, from {len(setup.data)} in the data"
    )
    if (ranks := setup.parallel).size > 1:
        say(f"Ranks: {ranks.size}; shares of the experts: {ranks.expert_parallel}; of a batch: {ranks.data_size}")
    say(
        f"Disk: needs up to {format_size(cost.scratch)} of scratch and {format_size(setup.run_bytes(cost))} for "
        f"the run; writes up to {format_size(cost.per_step)} a step, "
        f"{format_size(cost.per_run(setup.steps_left, setup.saves))} in all"
    )
    trainable, total = setup.parameters()
    say(f"Trainable parameters: {trainable:,} of {total:,} ({trainable / total:.2%})")
    say(f"One example, with « and » around what carries loss:\n{setup.example()}")
