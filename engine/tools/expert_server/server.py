"""The gRPC server. Its threads check, queue and encode; only the thread that calls `run` computes."""

import hmac
import logging
import socket
import ssl
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from pagemoe.pager.errors import PagemoeError
from pagemoe.remote.settings import TOKEN_VARIABLE, Address, Listening
from pagemoe.remote.wire import DESCRIBE, METHODS, SERVICE, Message, RemoteError, load_grpc
from pagemoe.tools.expert_server.backlog import Backlog, Entry
from pagemoe.tools.expert_server.batching import run_batch
from pagemoe.tools.expert_server.calls import read_call, read_message
from pagemoe.tools.expert_server.hosting import QUEUED_MESSAGES, Hosted

_SPARE_THREADS = 16  # beyond the queue and a batch: for calls that are being read, answered or refused
_STOP_CHECK_SECONDS = 0.2
_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second server on this port would silently take some of the calls
    "grpc.http2.min_ping_interval_without_data_ms": 1_000,
    # A client that vanishes in the middle of a call must not keep its thread.
    "grpc.keepalive_time_ms": 60_000,
}


def check_can_listen(listening: Listening) -> None:
    """Raise now what starting would raise after the experts had loaded, and with a cause."""
    load_grpc()
    if listening.tls_cert is not None:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(listening.tls_cert, listening.tls_key, password="")
        except OSError as error:
            raise PagemoeError(
                f"--tls-cert and --tls-key must be a PEM certificate and its plain key: {error}"
            ) from None
    host = listening.host.strip("[]")
    try:
        socket.create_server((host, listening.port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, TypeError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise PagemoeError(f"cannot listen on {host}, port {listening.port}: {cause.partition(' (')[0]}") from None


class ExpertServer:
    def __init__(self, hosted: Hosted, listening: Listening) -> None:
        self._grpc = grpc = load_grpc()
        self._hosted, self._stopping = hosted, False
        self._secret = f"Bearer {listening.token}".encode() if listening.token else None
        self.calls = self.batches = 0  # computed so far
        self.backlog = Backlog(
            max_calls=listening.max_queue,
            max_bytes=QUEUED_MESSAGES * hosted.max_message,
            max_tokens=hosted.offer.max_tokens,
        )
        self._handlers = {SERVICE + m: grpc.unary_unary_rpc_method_handler(partial(self._answer, m)) for m in METHODS}
        # As a stream, the request is never read.
        self._refusal = grpc.stream_unary_rpc_method_handler(self._refuse)
        threads = 2 * listening.max_queue + _SPARE_THREADS
        options = _OPTIONS | {"grpc.max_receive_message_length": hosted.max_message}
        self._server = grpc.server(
            ThreadPoolExecutor(threads), [self], options=list(options.items()), maximum_concurrent_rpcs=threads
        )
        self.address = self._bind(listening)
        self._server.start()

    def run(self) -> None:
        """Compute until `stop`."""
        try:
            while not self._stopping:
                self.step(_STOP_CHECK_SECONDS)
        finally:
            self.close()

    def step(self, timeout: float) -> None:
        """Compute one batch, if a call comes within `timeout` seconds."""
        batch = self.backlog.take(timeout)
        if not batch:
            return
        self.calls, self.batches = self.calls + len(batch), self.batches + 1
        try:
            with torch.no_grad():
                replies = run_batch([entry.call for entry in batch])
        except BaseException as error:  # a read may fail or memory run out, and later calls may still succeed
            logging.getLogger("pagemoe").error("error: a batch failed: %s", error)
            for entry in batch:
                entry.reply.set_exception(RemoteError("INTERNAL", "the server failed; its log has the cause"))
            if not isinstance(error, Exception):
                raise
        else:
            for entry, reply in zip(batch, replies, strict=True):
                entry.reply.set_result(reply)

    def stop(self) -> None:
        """Let `run` return after its batch. Safe in a signal handler."""
        self._stopping = True

    def close(self) -> None:
        stopped = self._server.stop(grace=1)
        self.backlog.close()
        stopped.wait()

    def service(self, details: Any) -> Callable[..., Any] | None:
        """gRPC asks this for each call's handler, before any of the request is read."""
        if self._secret is not None:
            given = next((value for key, value in details.invocation_metadata if key == "authorization"), "")
            if not hmac.compare_digest(given.encode(errors="replace"), self._secret):
                return self._refusal
        return self._handlers.get(details.method)

    def _refuse(self, _: object, context: Any) -> None:
        context.abort(self._grpc.StatusCode.UNAUTHENTICATED, f"the token is missing or wrong; set {TOKEN_VARIABLE}")

    def _answer(self, method: str, payload: bytes, context: Any) -> bytes:
        offer = self._hosted.offer
        try:
            if method == DESCRIBE:
                read_message(payload)
                return Message(fields=vars(offer)).encode()
            entry = Entry(read_call(method, payload, offer, self._hosted.pager.layers), len(payload), context.is_active)
            self.backlog.add(entry)
            return Message(entry.reply.result()).encode()
        except RemoteError as error:
            return context.abort(self._grpc.StatusCode[error.status], str(error))

    def _bind(self, listening: Listening) -> Address:
        host = f"[{listening.host.strip('[]')}]" if ":" in listening.host else listening.host
        place = f"{host}:{listening.port}"
        try:
            if listening.tls_key is None or listening.tls_cert is None:
                return Address(host, self._server.add_insecure_port(place))
            pair = listening.tls_key.read_bytes(), listening.tls_cert.read_bytes()
            return Address(host, self._server.add_secure_port(place, self._grpc.ssl_server_credentials([pair])), True)
        except RuntimeError:
            raise PagemoeError(f"cannot listen on {place}") from None
