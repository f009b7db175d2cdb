"""Who may use the server. Light to import, so that a bad address is refused before the model loads."""

import hmac
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from pagemoe.pager.errors import PagemoeError
from pagemoe.remote.settings import is_loopback

_REMEDY = "set PAGEMOE_API_KEY, or pass --allow-unauthenticated"


@dataclass(frozen=True, kw_only=True)
class Access:
    key: str | None
    open_to_all: bool
    origins: tuple[str, ...] = ()  # of web pages that may call the server, or `*`
    hosts: tuple[str, ...] = ()  # names by which a server with no key may be called, besides loopback's

    def __post_init__(self) -> None:
        if self.key is not None and not (self.key and all("!" <= character <= "~" for character in self.key)):
            raise PagemoeError("the API key must be visible ASCII characters, and at least one")
        for origin in self.origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\sA-Z*]+", origin):
                raise PagemoeError(
                    f"--allow-origin {origin} must be like https://example.com, in lower case with no path"
                )
        for host in self.hosts:
            if not host or _host_of(f"//{host}") != host.lower().strip("[]") or "*" in host:
                raise PagemoeError(f"--allow-host {host} must be a name or an address, with no port")

    @property
    def local_only(self) -> bool:
        return self.key is None and not self.open_to_all

    def listen(self, host: str, port: int) -> socket.socket:
        try:
            found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
            family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            if self.local_only and not is_loopback(str(address[0])):
                raise PagemoeError(f"--host {host} would let other machines use the model; {_REMEDY}")
            listener = socket.create_server(address, family=family)
        except (OSError, UnicodeError) as error:
            reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
            raise PagemoeError(f"cannot listen on {host} port {port}: {reason}") from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit this
        return listener

    def objection(self, headers: Mapping[str, str]) -> tuple[int, str, str] | None:
        """The status, message and code with which to refuse a request, if any."""
        if self.key is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            keys = given.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
            if not any(hmac.compare_digest(key.encode(), self.key.encode()) for key in keys):
                return 401, "the API key is wrong or missing; send `Authorization: Bearer KEY`", "invalid_api_key"
        elif self.local_only:
            # Any web page can make a browser call loopback, but the browser then names that page's host.
            host, origin = _host_of("//" + headers.get("host", "localhost")), headers.get("origin", "//localhost")
            known_host = is_loopback(host) or host in (name.lower().strip("[]") for name in self.hosts)
            if not known_host or not (is_loopback(_host_of(origin)) or {origin, "*"}.intersection(self.origins)):
                remedy = f"pass --allow-{'origin' if known_host else 'host'}, or set PAGEMOE_API_KEY"
                return 403, f"this server answers only requests to and from localhost; {remedy}", "not_local"
        return None


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
