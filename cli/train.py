"""`pagemoe train`."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pagemoe.cli.options import (
    COUNT,
    NUMBER,
    PATH,
    SEED,
    ListCommand,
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
from pagemoe.options import SCHEDULES, Recipe
from pagemoe.units import format_size

if TYPE_CHECKING:
    from pagemoe.training.loop import Loop, Summary
    from pagemoe.training.setup import TrainingRequest, TrainingSetup


@click.command("train", cls=ListCommand)
@data_option()
@click.option("--out", type=PATH, required=True, metavar="RUN", help="The run folder to write.")
@click.option("--resume", is_flag=True, help="Continue from the last save in --out, if there is one.")
@recipe_option("steps", COUNT, "Optimiser steps. By default, one pass over the data.")
@sizing_options
@recipe_option("lora_alpha", NUMBER, "Adapters are scaled by alpha / rank.")
@recipe_option("lr", NUMBER, "Peak learning rate. By default, chosen from the model's width and the method.")
@recipe_option("trunk_lr_factor", NUMBER, "Multiplies the learning rate outside the experts.")
@recipe_option("schedule", click.Choice(SCHEDULES), "Decay after warm-up, to a tenth of the peak.")
@recipe_option("warmup_steps", click.IntRange(min=0), "By default, 5% of the steps and at most 100.")
@recipe_option("weight_decay", NUMBER, "Decoupled weight decay.")
@recipe_option("max_grad_norm", NUMBER, "Clip the global gradient norm to this; 0 turns clipping off.")
@recipe_option("balance_coef", NUMBER, "Weight of the load-balancing loss. By default, the model's own.")
@recipe_option("z_coef", NUMBER, "Weight of the router's z loss, which keeps its logits small.")
@recipe_option("val_split", click.FloatRange(0, 1, max_open=True), "Hold out this share, from the end of the data.")
@click.option("--val-data", type=PATH, multiple=True, metavar="PATH...", help="Held-out data, in place of a split.")
@click.option("--eval-every", type=COUNT, help="Steps between evaluations. By default, only at the start and the end.")
@click.option("--save-every", type=COUNT, default=500, help="Steps between saves. The last step is always saved.")
@recipe_option("seed", SEED, "Of the data order, adapters, dropout and rounding.")
@expert_parallel_option
@lanes_option
@zero_stage_option
@timeout_option
@model_options
@json_option
def command(source: str, eval_every: int | None, as_json: bool, **options: Any) -> int:
    """Fine-tune a model into a run folder. Ctrl-C saves and exits."""
    from pagemoe.training.setup import TrainingRequest

    own = {name: options.pop(name) for name in ("data", "val_data", "out", "save_every", "resume")}
    with joined(options) as parallel:
        request = TrainingRequest(
            source=source, settings=take_given(Recipe, options), model_options=options, parallel=parallel, **own
        )
        loop, summary, status = run(request, eval_every=eval_every)
        result(vars(summary) | report_ranks(loop.model.pager), describe(summary, request.out), as_json=as_json)
    return status


def run(request: "TrainingRequest", *, eval_every: int | None = None) -> tuple["Loop", "Summary", int]:
    """Train with progress on stderr. The number is the exit status."""
    from pagemoe.training.loop import Loop
    from pagemoe.training.setup import TrainingSetup

    with Bars() as bars:
        setup = TrainingSetup(request, bars.phase)
        loop = Loop(setup, bars.phase, eval_every=eval_every)
        _announce(setup, bars)  # after loading, so that a refusal is the only line
        advance = bars.phase("Training", loop.trainer.steps)

        def on_step(record: dict[str, Any]) -> None:
            if record["skipped"]:
                bars.note(f"warning: skipped a batch after step {record['step']}: its gradient was not finite")
                return
            hits = record["hits"] / max(1, record["hits"] + record["misses"])
            detail = (
                f"step {record['step']}, loss {record['loss']:.3f}, {record['tokens'] / record['seconds']:.0f} tok/s"
            )
            advance(record["step"], setup.recipe.steps, f"{detail}, {hits:.0%} hits")

        with closing(loop.trainer), stopping_on_signals(loop) as caught:
            summary = loop.run(on_step)
    return loop, summary, 128 + caught[0] if caught else 0


def describe(summary: "Summary", out: Path) -> str:
    parts = [f"Saved step {summary.step} in {out}"]
    if summary.loss is not None:
        parts.append(f"loss {summary.loss:.4f}")
    if summary.val_loss is not None:
        before = "" if summary.initial_val_loss is None else f" (from {summary.initial_val_loss:.4f})"
        parts.append(f"held-out loss {summary.val_loss:.4f}{before}")
    return ", ".join(parts) + ("; add --resume to continue" if summary.interrupted else "")


def _announce(setup: "TrainingSetup", bars: Bars) -> None:
    recipe, cost = setup.recipe, setup.cost
    warn_of_cuts(setup.data, bars.note)
    bars.note(
        f"{'Resuming' if setup.saved else 'Training'} {recipe.trainable} with {recipe.optimizer} at lr {recipe.lr:g}: "
        f"{setup.steps_left} steps of {recipe.batch_size} sequences, from {len(setup.data)} in the data"
    )
    if (ranks := setup.parallel).size > 1:
        bars.note(f"Ranks: {ranks.size}; shares of the experts: {ranks.expert_parallel}; of a batch: {ranks.data_size}")
    bars.note(
        f"Disk: needs up to {format_size(cost.scratch)} of scratch and {format_size(cost.run_folder(setup.saves))} for "
        f"the run; writes up to {format_size(cost.per_step)} a step, "
        f"{format_size(cost.per_run(setup.steps_left, setup.saves))} in all"
    )
