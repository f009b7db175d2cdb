"""Running the server: HTTP on a thread of its own, and the model on the caller's."""

import socket
import threading
from collections.abc import Callable

import uvicorn

from pagemoe.pager.errors import PagemoeError
from pagemoe.serving.http.access import Access
from pagemoe.serving.http.app import Routes
from pagemoe.serving.http.protocol import Refusal
from pagemoe.serving.service import Service

SPARE_CONNECTIONS = 256  # beyond those of the batch and the queue
_POLL_SECONDS, _GRACE_SECONDS = 0.1, 3


class Server:
    def __init__(self, service: Service, name: str, access: Access) -> None:
        self._scheduler, limits = service.scheduler, service.scheduler.limits
        config = uvicorn.Config(
            Routes(service, name, access).app(),
            log_level="warning",
            ws="none",
            lifespan="off",
            server_header=False,
            limit_concurrency=limits.batch + limits.queue + SPARE_CONNECTIONS,
            timeout_keep_alive=75,  # longer than clients keep a connection, so that none is closed as it is reused
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        self._http = uvicorn.Server(config)

    def stop(self) -> None:
        """Safe in a signal handler. Requests that are open get a 503."""
        self._http.should_exit = True
        self._scheduler.closing = Refusal(503, "the server is shutting down")

    def run(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        thread = threading.Thread(target=self._http.run, args=([listener],), name="http", daemon=True)
        thread.start()
        on_ready()
        while thread.is_alive():
            if self._scheduler.wait(_POLL_SECONDS):
                self._scheduler.step()
        if self._scheduler.closing is None:
            raise PagemoeError("the HTTP server stopped by itself; the lines above say why")
