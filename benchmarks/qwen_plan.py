"""Print the plans for Qwen3-30B-A3B with 11 GiB of a GPU and 24 GiB of RAM. It needs neither: nothing is loaded."""

import json
import os
from pathlib import Path

import torch
from common import print_table, scratch

from pagemoe.checkpoint import internals
from pagemoe.checkpoint.folder import SINGLE_FILE, make_config
from pagemoe.checkpoint.presets import PRESET_CONFIGS
from pagemoe.memory.machine import Machine
from pagemoe.options import Recipe
from pagemoe.pager.header import Spec, encode_header
from pagemoe.training.setup import cost_of, loader_for, workload_for
from pagemoe.units import GIB, format_size

MACHINE = Machine(host=24 * GIB, device=11 * GIB, runtime=2 * GIB)
RECIPES = {
    "LoRA": Recipe(trainable="lora", batch_size=4, seq_len=2048),
    "16 experts a layer": Recipe(
        trainable="experts", experts_top=16, optimizer="adafactor", batch_size=4, seq_len=2048
    ),
    "Everything": Recipe(optimizer="adafactor", step_in_backward=True, batch_size=2, seq_len=2048),
}


def write_hollow_checkpoint(folder: Path) -> None:
    """A real header in front of a hole, which takes no disk."""
    values = PRESET_CONFIGS["qwen3-30b"]
    (folder / "config.json").write_text(json.dumps(values))
    state = internals.build_skeleton(make_config(values, "the preset"), torch.bfloat16).state_dict()
    specs = {name: Spec.of(tensor) for name, tensor in state.items()}
    size = (folder / SINGLE_FILE).write_bytes(encode_header(specs, {}))
    os.truncate(folder / SINGLE_FILE, size + sum(spec.nbytes for spec in specs.values()))


def row(folder: Path, recipe: Recipe) -> list[object]:
    loader = loader_for(folder, recipe, {"device": "cpu"})
    loader.pager.cache.planner._machine = MACHINE
    plan, cost = loader.pager.cache.planner.solve(workload_for(loader, recipe)), cost_of(loader, recipe)
    sizes = plan.total("device"), plan.total("host"), cost.scratch, cost.save, cost.per_step
    return [plan.slots["weights"], plan.frames["weights"], *map(format_size, sizes)]


if __name__ == "__main__":
    with scratch() as hollow:
        write_hollow_checkpoint(hollow)
        header = ["Trains", "Experts on the GPU", "Experts in RAM", "GPU", "RAM", "Scratch", "A save", "Written a step"]
        print_table(header, ([name, *row(hollow, recipe)] for name, recipe in RECIPES.items()))
