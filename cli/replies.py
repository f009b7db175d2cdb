"""Showing a reply in the terminal."""

import re
import sys
from typing import TYPE_CHECKING

import click

from pagemoe.cli.output import note

if TYPE_CHECKING:
    from pagemoe.chat.prompts import Prompts
    from pagemoe.serving.sequence import Event

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not drive the terminal

think_option = click.option(
    "--think/--no-think", default=None, help="Whether the model reasons first. By default, as its template has it."
)


def effort_for(think: bool | None, prompts: "Prompts") -> str | None:
    """The reasoning effort that `--think` or `--no-think` stands for."""
    if think is None:
        return None
    effort = "medium" if think else "none"
    variables = prompts.thinking(effort)
    if not variables:
        note("warning: this model's chat template has no switch for thinking")
    elif not think and variables.get("reasoning_effort", "none") != "none":
        note(f"warning: this model always thinks, so its effort is set to {variables['reasoning_effort']}")
    return effort


def write(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()


class Printer:
    """Replies go to stdout, and reasoning, dimmed, to stderr."""

    def __init__(self) -> None:
        self._reasoning = False

    def show(self, event: "Event") -> None:
        from pagemoe.chat.replies import Reasoning

        if isinstance(event, Reasoning):
            click.secho(_CONTROLS.sub("", event.text), err=True, dim=True, nl=False)
        elif self._reasoning:
            note("\n")
        self._reasoning = isinstance(event, Reasoning)
        if isinstance(event, str):
            write(_CONTROLS.sub("", event) if sys.stdout.isatty() else event)
