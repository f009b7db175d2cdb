"""`pagemoe serve`."""

import signal
from contextlib import closing
from typing import Any

import click

from pagemoe.cli.chat import open_service
from pagemoe.cli.options import COUNT, Text, model_options
from pagemoe.cli.output import report_pager
from pagemoe.cli.signals import handling
from pagemoe.extras import require

_EXTRA = ("fastapi", "llguidance", "prometheus_client", "pydantic", "uvicorn")


@click.command("serve")
@click.option("--host", default="127.0.0.1", help="The address to listen on. Any but loopback needs a key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 picks a free one.")
@click.option("--api-key", envvar="PAGEMOE_API_KEY", show_envvar=True, help="The key that clients must send.")
@click.option("--allow-unauthenticated", is_flag=True, help="Without a key, serve anyone who can reach the address.")
@click.option(
    "--allow-origin", multiple=True, metavar="URL", help="A web page that may call the server, or *. Repeatable."
)
@click.option(
    "--allow-host", multiple=True, metavar="NAME", help="Without a key, another name to answer to. Repeatable."
)
@click.option("--name", type=Text(), help="The model's name in requests. By default, SOURCE.")
@click.option("--max-batch", type=click.IntRange(1, 256), default=8, help="Sequences that are decoded together.")
@click.option("--max-queue", type=click.IntRange(0, 4096), default=64, help="Sequences that may wait their turn.")
@click.option("--cache-tokens", type=COUNT, help="KV cache for all sequences together. By default, two contexts.")
@model_options
def command(
    source: str,
    host: str,
    port: int,
    api_key: str | None,
    allow_unauthenticated: bool,
    allow_origin: tuple[str, ...],
    allow_host: tuple[str, ...],
    name: str | None,
    **options: Any,
) -> int:
    """Serve the model through OpenAI's and Anthropic's HTTP APIs."""
    require("serve", "serving", *_EXTRA)
    from pagemoe.serving.http.access import Access

    access = Access(key=api_key, open_to_all=allow_unauthenticated, origins=allow_origin, hosts=allow_host)
    name = name or source
    caught: list[int] = []
    with access.listen(host, port) as listener, closing(open_service(source, options)) as service:
        from pagemoe.serving.http.server import Server

        address, port = listener.getsockname()[:2]
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        server = Server(service, name, access)

        def stop(number: int) -> None:
            if caught:
                raise KeyboardInterrupt
            caught.append(number)
            server.stop()

        with handling(stop, signal.SIGINT, signal.SIGTERM):
            server.run(listener, lambda: click.echo(f"Serving {name} at {url}"))
        report_pager(service.model.pager)
    return 128 + caught[0]
