"""`pagemoe report`."""

from pathlib import Path

import click

from pagemoe.cli.options import PATH, json_option
from pagemoe.cli.output import result


@click.command("report")
@click.argument("run", type=PATH)
@click.option("--out", type=PATH, metavar="FILE", help="The page to write. By default, report.html in the run.")
@json_option
def command(run: Path, out: Path | None, as_json: bool) -> None:
    """Write one HTML page of a run's loss, speed, disk traffic and expert use."""
    from pagemoe.tools.report.training import REPORT_FILE, write_training_report

    out = out or run / REPORT_FILE
    write_training_report(run, out)
    result({"path": str(out)}, f"Wrote {out}", as_json=as_json)
