"""`pagemoe doctor`."""

from pathlib import Path

import click

from pagemoe.cli.options import PATH, json_option
from pagemoe.cli.output import note, result
from pagemoe.cli.signals import unwinding_on_signals
from pagemoe.pager.errors import PagemoeError


@click.command("doctor")
@click.option("--device", default="auto", help="auto, cpu, cuda or cuda:N.")
@click.option("--workdir", type=PATH, help="Where to measure the disk. By default, the user's cache folder.")
@json_option
def command(device: str, workdir: Path | None, as_json: bool) -> None:
    """Measure this machine, and check generation and training on it. It downloads nothing."""
    from pagemoe.memory.machine import resolve_device, resolve_workdir
    from pagemoe.tools.doctor import describe_machine, examine

    say, where, checks = note if as_json else click.echo, resolve_device(device), []
    machine = describe_machine(where)
    gpu = f", {machine['gpu']['name']}" if machine["gpu"] else ""
    say(f"{machine['system']}, {machine['cpu']}, {machine['threads']} threads{gpu}")
    say(", ".join(f"{name} {version}" for name, version in machine["versions"].items()))
    with unwinding_on_signals():
        for finding in examine(where, resolve_workdir(workdir)):
            say(f"{finding.status:<9}  {finding.name}: {finding.detail}")
            checks.append(vars(finding) | {"ok": finding.ok})
    failed = [str(check["name"]) for check in checks if not check["ok"]]
    result({"ok": not failed, "machine": machine, "checks": checks}, None, as_json=as_json)
    if failed:
        raise PagemoeError(f"these checks failed: {', '.join(failed)}; `pagemoe doctor --json` makes a bug report")
