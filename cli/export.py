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
@click.option("--adapter", "for_peft", is_flag=True, help="Write only the LoRA adapters, for PEFT.")
@click.option("--gguf", is_flag=True, help="Write only the LoRA adapters, for llama.cpp. --out may be NAME.gguf.")
@local_model_options
@json_option
def command(source: str, out: Path, for_peft: bool, gguf: bool, as_json: bool, **options: Any) -> None:
    """Write a run as a standard Hugging Face checkpoint, with any adapters merged."""
    from pagemoe.checkpoint.writing import check_unused, check_unused_file
    from pagemoe.loader.build import build_for_one_pass
    from pagemoe.memory.machine import peak_rss
    from pagemoe.models.export import export_model
    from pagemoe.models.gguf_adapter import ADAPTER_FILE, export_gguf_adapter
    from pagemoe.models.peft_export import export_adapter

    if gguf and out.suffix == ".gguf":
        check_unused_file(out)
    else:
        check_unused(out)
        out = out / ADAPTER_FILE if gguf else out
    model = build_for_one_pass(source, **options)
    base = None
    with unwinding_on_signals(), Bars() as bars:
        if gguf:
            export_gguf_adapter(model, out)
        elif for_peft:
            export_adapter(model, out)
        elif base := export_model(model, out, progress=bars.phase("Writing")):
            bars.note(f"The experts are quantised, so the export was made from {base}")
    size = out.stat().st_size if gguf else sum(path.stat().st_size for path in out.iterdir())
    values = {"path": str(out), "bytes_written": size, "peak_rss_mib": peak_rss() >> 20}
    values["base_weights"] = base.kind if base else None
    result(values, f"Exported {out} ({format_size(size)})", as_json=as_json)
