"""`pagemoe serve-experts`."""

import re
import signal
from functools import partial
from typing import Any

import click

from pagemoe.cli.options import PATH, field_option, local_model_options, spin_briefly
from pagemoe.cli.output import Bars, note, report_pager
from pagemoe.cli.start import import_libraries
from pagemoe.remote.settings import TOKEN_VARIABLE, Listening
from pagemoe.units import format_size

_option = partial(field_option, Listening)


def _layers(ctx: click.Context, param: click.Parameter, text: str | None) -> range | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
    if match is None or not (layers := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise click.BadParameter("give a layer or a rising range, such as 0-11.")
    return layers


@click.command("serve-experts")
@click.option(
    "--layers", metavar="A-B", callback=_layers, help="Decoder layers to serve, ends included. By default, all."
)
@_option("host", str, "The address to listen on. Any but loopback needs a token.")
@_option("port", click.IntRange(0, 65535), "0 takes a free one.")
@click.option(
    "--token",
    envvar=TOKEN_VARIABLE,
    show_envvar=True,
    help="The secret that clients must send. Prefer the variable, which process listings do not show.",
)
@_option("tls_cert", PATH, "A PEM certificate chain. With --tls-key, serves over TLS.")
@_option("tls_key", PATH, "The certificate's PEM key.")
@_option("max_queue", click.IntRange(1, 1024), "Calls that may wait. More are refused.")
@local_model_options
def command(source: str, layers: range | None, **options: Any) -> None:
    """Run a model's experts for other machines, until Ctrl-C.

    Here --max-context is the most tokens in one call.
    """
    listening = Listening(**{name: options.pop(name) for name in vars(Listening())})
    spin_briefly()
    import_libraries()

    from pagemoe.tools.expert_server.calls import layer_range
    from pagemoe.tools.expert_server.hosting import host
    from pagemoe.tools.expert_server.server import ExpertServer, check_can_listen

    check_can_listen(listening)
    with Bars() as bars:
        hosted = host(source, layers, bars.phase, **options)
    pager, offer, server = hosted.pager, hosted.offer, ExpertServer(hosted, listening)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: server.stop())
    note(
        f"{pager.cache.local_experts} experts of {offer.model}, with {pager.stats().slots} slots. A call may have "
        f"{offer.max_tokens} tokens and {format_size(hosted.max_message)}, and {listening.max_queue} may wait."
    )
    if not listening.on_loopback and listening.tls_cert is None:
        note("warning: without --tls-cert, the token and all activations cross the network unencrypted")
    click.echo(f"Serving {layer_range(offer.layers)} on {server.address}")
    server.run()
    note(f"Stopped after {server.calls} calls in {server.batches} batches")
    report_pager(pager)
