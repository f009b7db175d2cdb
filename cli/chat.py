"""`pagemoe chat`."""

import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from pagemoe.cli.options import COUNT, Text, model_options, sampling_options, take_given
from pagemoe.cli.output import Bars, note
from pagemoe.cli.replies import Printer, effort_for, think_option, write
from pagemoe.cli.signals import handling
from pagemoe.cli.start import import_libraries
from pagemoe.options import SamplingParams
from pagemoe.pager.errors import PagemoeError

if TYPE_CHECKING:
    from pagemoe.serving.conversation import Conversation
    from pagemoe.serving.sequence import Sequence
    from pagemoe.serving.service import Service

_HELP = (
    "Ctrl-C stops a reply. Alt-Enter or a final \\ starts a new line. /think and /nothink switch reasoning, "
    "/reset forgets the chat, and /exit or Ctrl-D leaves."
)
_COMMAND = re.compile(r"/[\w?-]+(?:[ \t].*)?")  # one line, and not a path such as /etc/hosts


@click.command("chat")
@click.option("--system", type=Text(), help="The system message.")
@click.option("--max-new-tokens", type=COUNT, help="The most tokens in a reply. By default, what the context leaves.")
@think_option
@sampling_options
@model_options
def command(source: str, system: str | None, max_new_tokens: int | None, think: bool | None, **options: Any) -> None:
    """Talk to a model in the terminal."""
    params = SamplingParams(**take_given(SamplingParams, options))
    with closing(open_service(source, options)) as service:
        from pagemoe.serving.conversation import Conversation

        conversation = Conversation(service, system, params, max_new_tokens, effort=effort_for(think, service.prompts))
        if sys.stdin.isatty():
            note(_HELP)
        for text in _messages():
            if text in ("/exit", "/quit"):
                break
            try:
                if _COMMAND.fullmatch(text):
                    _obey(text, conversation, service)
                elif text:
                    text = text[1:] if text.startswith("//") and _COMMAND.fullmatch(text[1:]) else text
                    _take_turn(conversation, text)
            except _Refused as error:
                if not sys.stdin.isatty():
                    raise
                note(f"error: {error}")


class _Refused(PagemoeError):
    """What was typed cannot be used. At a terminal, the chat goes on."""


def _obey(text: str, conversation: "Conversation", service: "Service") -> None:
    if text == "/reset":
        conversation.reset()
        note("The chat is forgotten.")
    elif text in ("/think", "/nothink"):
        conversation.effort = effort_for(text == "/think", service.prompts)
    elif text == "/help":
        note(_HELP)
    else:
        raise _Refused(f"there is no command {text[:40]!r}; /help lists them, and // starts a message with /")


def open_service(source: str, options: dict[str, Any]) -> "Service":
    import_libraries(source, options)
    from pagemoe.serving.service import Service

    service = Service(source, **options)
    with Bars() as bars:
        service.warm_up(bars.phase("Loading experts"))
    if service.lowered_from:
        note(
            f"The context is {service.scheduler.limits.context} tokens, not {service.lowered_from}, "
            "to leave memory for experts; --max-context sets it."
        )
    if not service.prompts.has_template:
        note("warning: this model has no chat template, so it just continues the text of the messages")
    return service


def _messages() -> Iterator[str]:
    """A line or a paste each. At a terminal, Ctrl-C drops what has been typed."""
    terminal, lines = sys.stdin.isatty(), list[str]()
    read = _editor() if terminal else _read_line
    while True:
        try:
            lines.append(read("... " if lines else ">>> "))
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


def _editor() -> Callable[[str], str]:
    """Editing, a history that lasts as long as the chat, and bracketed paste."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    return PromptSession[str](key_bindings=keys, output=create_output(always_prefer_tty=True)).prompt


def _read_line(_: str) -> str:
    """UTF-8, whatever the locale."""
    if not (line := sys.stdin.buffer.readline()):
        raise EOFError
    return line.decode(errors="replace").rstrip("\r\n")


def _take_turn(conversation: "Conversation", text: str) -> None:
    try:
        sequence = conversation.ask(text, Printer().show)
    except PagemoeError as error:
        raise _Refused(str(error)) from error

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
