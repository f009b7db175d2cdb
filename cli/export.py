"""`pagemoe export`."""

from pathlib import Path
from typing import Any

import click

from pagemoe.cli.options import PATH, json_option, local_model_options
from pagemoe.cli.output import Bars, result
from pagemoe.cli.signals import unwinding_on_signals
from pagemoe.units import format_size


@click.command("export")
@click.option("--out", type=PATH, required=True, metavar="DIR", help="A new or empty folder.")
@click.option("--adapter", is_flag=True, help="Write only the LoRA adapters, for PEFT.")
@local_model_options
@json_option
def command(source: str, out: Path, adapter: bool, as_json: bool, **options: Any) -> None:
    """Write a run as a standard Hugging Face checkpoint, with any adapters merged."""
    from pagemoe.checkpoint.writing import check_unused
    from pagemoe.loader.build import build_for_one_pass
    from pagemoe.memory.machine import peak_rss
    from pagemoe.models.export import export_adapter, export_model

    check_unused(out)
    model = build_for_one_pass(source, **options)
    base = None
    with unwinding_on_signals(), Bars() as bars:
        if adapter:
            export_adapter(model, out)
        elif base := export_model(model, out, progress=bars.phase("Writing")):
            bars.note(f"The experts are quantised, so the export was made from {base}")
    size = sum(path.stat().st_size for path in out.iterdir())
    values = {"path": str(out), "bytes_written": size, "peak_rss_mib": peak_rss() >> 20}
    values["base_weights"] = base.kind if base else None
    result(values, f"Exported {out} ({format_size(size)})", as_json=as_json)
