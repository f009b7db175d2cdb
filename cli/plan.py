"""`pagemoe plan`."""

from typing import TYPE_CHECKING, Any

import click

from pagemoe.cli.options import json_option, local_model_options, sizing_options, take_given
from pagemoe.cli.output import result
from pagemoe.cli.plans import Show, printer, show_generating, show_model, show_training
from pagemoe.options import Recipe
from pagemoe.units import MIB, format_size

if TYPE_CHECKING:
    from pagemoe.decode.estimate import DecodeEstimate
    from pagemoe.loader.build import ModelLoader

_SPEEDS = ("decode_tok_s", "prefill_tok_s", "train_step_seconds", "memory_bytes_s", "matmul_flops_s")


@click.command("plan")
@local_model_options
@sizing_options
@json_option
def command(source: str, as_json: bool, **options: Any) -> None:
    """Say whether a model will run here, and how fast, without downloading or loading its weights.

    SOURCE may also be a folder with only config.json. With --device-memory, --device cuda may name a card that is
    not here. The training options describe the run to plan for.
    """
    from pagemoe.decode.estimate import estimate_decoding, measure_disk
    from pagemoe.memory.machine import is_present, peak_rss
    from pagemoe.tools.rates import disk_rate
    from pagemoe.training.setup import loader_for, recipe_for

    recipe = recipe_for(source, take_given(Recipe, options), options)
    loader = loader_for(source, recipe, options | {"plan_only": True})
    loader.plan_for_context()
    show, pages = printer(as_json=as_json), loader.planner.plan.pools["weights"]
    download = _download_bytes(loader)
    values = show_model(loader, show, f"About {format_size(download)} to download." if download else "It is all here.")
    if loader.checkpoint.is_readable and is_present(loader.device):
        speed = measure_disk(loader.pager)
    else:
        speed = disk_rate(loader.pager.cache.workdir(), pages.nbytes, pages.count * pages.nbytes)
    estimate = estimate_decoding(loader.checkpoint, loader.pager, speed)
    values |= show_generating(loader, estimate, show) | show_training(loader, recipe, show)
    speeds = dict.fromkeys(_SPEEDS)
    if is_present(loader.device):
        speeds |= _show_speeds(loader, estimate, recipe if values["training"] else None, show)
    else:
        show("\nThe card is not here, so only the disk was measured.")
    unloaded = {"hit_rate": estimate.hit_rate, "bytes_read": 0, "stall_seconds": 0.0, "peak_rss_mib": peak_rss() // MIB}
    values |= {"decoding": None, "blocks": None, "slots": values["generating"]["slots"], **unloaded}
    result(values | {"download_bytes": download, "speeds": speeds}, None, as_json=as_json)


def _download_bytes(loader: "ModelLoader") -> int:
    """Of the files that are still on the hub. With only a config, it is the size of the weights."""
    from pagemoe.checkpoint.hub_file import HubFile

    checkpoint, adapter, pages = loader.checkpoint, loader.source.adapter, loader.planner.plan.pools["weights"]
    files = [each.file for each in (*checkpoint.files.values(), *([adapter.weights] if adapter else []))]
    unknown = 0 if checkpoint.files else pages.count * pages.nbytes + loader.planner.trunk.nbytes
    return unknown + sum(file.size for file in files if isinstance(file, HubFile))


def _show_speeds(loader: "ModelLoader", disk: "DecodeEstimate", recipe: Recipe | None, show: Show) -> dict[str, float]:
    from pagemoe.tools.speeds import PROMPT_TOKENS, Speeds
    from pagemoe.training.setup import cost_of, workload_for

    speeds, plan = Speeds(loader, disk), loader.planner.plan
    found = {"decode_tok_s": speeds.decode_tok_s(plan), "prefill_tok_s": speeds.prefill_tok_s(plan)}
    show(
        f"\nMemory reads {format_size(speeds.memory_bytes_s)}/s, and products run at "
        f"{speeds.matmul_flops_s / 1e9:.0f} GFLOP/s. Expect about:\n"
        f"  {found['decode_tok_s']:,.1f} tok/s decoding\n"
        f"  {found['prefill_tok_s']:,.0f} tok/s reading a prompt of {PROMPT_TOKENS} tokens"
    )
    if recipe is not None:
        training = loader.planner.solve(workload_for(loader, recipe))
        found["train_step_seconds"] = speeds.train_step_seconds(training, recipe, cost_of(loader, recipe))
        show(f"  {found['train_step_seconds']:,.1f} s a training step of {recipe.batch_size} x {recipe.seq_len} tokens")
    return found | {"memory_bytes_s": speeds.memory_bytes_s, "matmul_flops_s": speeds.matmul_flops_s}
