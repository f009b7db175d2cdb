"""`pagemoe chat`."""

import re
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

import click

from pagemoe.cli.generate import write
from pagemoe.cli.options import COUNT, Text, model_options, sampling_options, take_given
from pagemoe.cli.output import Bars, note
from pagemoe.cli.signals import handling
from pagemoe.cli.start import import_libraries
from pagemoe.options import SamplingParams
from pagemoe.pager.errors import PagemoeError

if TYPE_CHECKING:
    from pagemoe.serving.conversation import Conversation
    from pagemoe.serving.sequence import Event, Sequence
    from pagemoe.serving.service import Service

_HELP = "Ctrl-C stops a reply. /reset forgets the chat, /exit or Ctrl-D leaves, and a final \\ continues a line."
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not drive the terminal


@click.command("chat")
@click.option("--system", type=Text(), help="The system message.")
@click.option("--max-new-tokens", type=COUNT, help="The most tokens in a reply. By default, what the context leaves.")
@sampling_options
@model_options
def command(source: str, system: str | None, max_new_tokens: int | None, **options: Any) -> None:
    """Talk to a model in the terminal."""
    from pagemoe.serving.conversation import Conversation

    params = SamplingParams(**take_given(SamplingParams, options))
    with closing(open_service(source, options)) as service:
        conversation = Conversation(service, system, params, max_new_tokens)
        if sys.stdin.isatty():
            with suppress(ImportError):
                import readline  # noqa: F401  (importing it gives `input` editing and history)
            note(_HELP)
        for text in _messages():
            if text in ("/exit", "/quit"):
                break
            if text == "/reset":
                conversation.reset()
                note("The chat is forgotten.")
            elif text == "/help":
                note(_HELP)
            elif text:
                _take_turn(conversation, text)


def open_service(source: str, options: dict[str, Any]) -> "Service":
    import_libraries(source, options)
    from pagemoe.serving.service import Service

    service = Service(source, **options)
    with Bars() as bars:
        service.warm_up(bars.phase("Loading experts"))
    if not service.prompts.has_template:
        note("warning: this model has no chat template, so it just continues the text of the messages")
    return service


def _messages() -> Iterator[str]:
    """A line each. At a terminal, Ctrl-C drops what has been typed."""
    terminal, lines = sys.stdin.isatty(), list[str]()
    while True:
        try:
            lines.append(input("... " if lines else ">>> ") if terminal else _read_line())
        except EOFError:
            write("\n" * terminal)
            yield "\n".join(lines).strip()
            return
        except KeyboardInterrupt:
            if not terminal:
                raise
            note("\nUse /exit or Ctrl-D to leave.")
            lines = []
            continue
        if lines[-1].endswith("\\"):
            lines[-1] = lines[-1][:-1]
        else:
            yield "\n".join(lines).encode(errors="surrogateescape").decode(errors="replace").strip()
            lines = []


def _read_line() -> str:
    """UTF-8, whatever the locale."""
    if not (line := sys.stdin.buffer.readline()):
        raise EOFError
    return line.decode(errors="replace").rstrip("\r\n")


def _take_turn(conversation: "Conversation", text: str) -> None:
    try:
        sequence = conversation.ask(text, _Printer().show)
    except PagemoeError as error:
        if not sys.stdin.isatty():
            raise
        note(f"error: {error}")
        return

    def interrupt(_: int) -> None:
        if sequence.cancelled and not sys.stdin.isatty():
            raise KeyboardInterrupt
        sequence.cancel()

    with handling(interrupt, signal.SIGINT):
        if conversation.dropped:
            note(f"The oldest {conversation.dropped} messages were dropped to fit --max-context.")
        _sum_up(sequence, conversation.finish(sequence))


def _sum_up(sequence: "Sequence", reason: str) -> None:
    write("\n")
    parts = [f"{sequence.prompt_length} + {sequence.generated} tokens", f"{sequence.reused} reused"]
    if sequence.decode_tok_s:
        parts += [f"first after {sequence.first_token_seconds:.1f} s", f"{sequence.decode_tok_s:.1f} tok/s"]
    parts += {"cancelled": ["stopped"], "length": ["cut at the token limit"]}.get(reason, [])
    click.secho(f"[{', '.join(parts)}]", err=True, dim=True)


class _Printer:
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
