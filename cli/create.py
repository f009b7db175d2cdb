"""`pagemoe create`."""

from pathlib import Path

import click

from pagemoe.cli.options import COUNT, PATH, SEED, json_option
from pagemoe.cli.output import Bars, result
from pagemoe.cli.signals import unwinding_on_signals
from pagemoe.options import PRESETS, QUANTISATIONS
from pagemoe.units import format_size


@click.command("create")
@click.argument("folder", metavar="DIR", type=PATH)
@click.option("--preset", type=click.Choice(PRESETS), default=PRESETS[0], help="The model's shape.")
@click.option("--config", type=PATH, help="A config.json to use in place of a preset.")
@click.option("--layers", type=COUNT, help="Change the number of layers.")
@click.option("--seed", type=SEED, default=0, help="Of the weights.")
@click.option("--quant", type=click.Choice(QUANTISATIONS), help="Write a packed store of quantised experts.")
@json_option
def command(
    folder: Path, preset: str, config: Path | None, layers: int | None, seed: int, quant: str | None, as_json: bool
) -> None:
    """Write a checkpoint with random weights. It may exceed RAM."""
    from pagemoe.models.creation import choose_config, write_random_model

    chosen = choose_config(preset, config, {} if layers is None else {"num_hidden_layers": layers})
    with unwinding_on_signals(), Bars() as bars:
        write_random_model(folder, chosen, seed, bars.phase("Writing"), quant=quant)
    size = sum(path.stat().st_size for path in folder.iterdir())
    result({"path": str(folder), "bytes_written": size}, f"Created {folder} ({format_size(size)})", as_json=as_json)
