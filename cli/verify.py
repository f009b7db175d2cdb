"""`pagemoe verify`."""

from pathlib import Path

import click

from pagemoe.cli.options import json_option, revision_option
from pagemoe.cli.output import Bars, note, result
from pagemoe.pager.errors import PagemoeError
from pagemoe.units import format_size


@click.command("verify")
@click.argument("source")
@revision_option
@click.option(
    "--source", "moved", metavar="FOLDER", help="Where a run's source checkpoint has moved to. The run keeps it."
)
@json_option
def command(source: str, revision: str | None, moved: str | None, as_json: bool) -> None:
    """Read a checkpoint or a run from end to end, and name what is damaged."""
    from pagemoe.tools.verify import point_to_source, verify

    if moved is not None:
        point_to_source(Path(source), moved)
        note(f"The run now reads its source from {moved}")
    with Bars() as bars:
        findings = verify(source, bars.phase("Checking"), revision)
    problems = findings.problems
    whole = f"This {findings.kind} is whole: {findings.tensors} tensors, {format_size(findings.bytes_checked)}"
    listing = "\n".join(problems) if len(problems) > 1 else None
    result({"ok": not problems} | vars(findings), listing if problems else whole, as_json=as_json)
    if problems:
        raise PagemoeError(problems[0] + (f" (and {len(problems) - 1} more problems)" if len(problems) > 1 else ""))
