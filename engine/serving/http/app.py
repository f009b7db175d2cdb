"""The HTTP routes."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from pagemoe.chat.prompts import TooLong
from pagemoe.checkpoint.identity import check_unchanged
from pagemoe.pager.errors import PagemoeError
from pagemoe.serving.http.access import Access
from pagemoe.serving.http.exchange import Exchange
from pagemoe.serving.http.metrics import Metrics
from pagemoe.serving.http.protocol import ChatRequest, CompletionRequest, Refusal, parse
from pagemoe.serving.scheduler import Busy
from pagemoe.serving.service import Service
from pagemoe.units import MIB

BODY_BYTES, BODY_SECONDS = 4 * MIB, 60
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_log = logging.getLogger("pagemoe.serve")


class Routes:
    def __init__(self, service: Service, name: str, access: Access) -> None:
        self._service, self._name, self._access, self._metrics = service, name, access, Metrics(service)
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "pagemoe"}
        self._card["max_model_len"] = service.scheduler.limits.context
        self._preparer = ThreadPoolExecutor(1)  # one body at a time is parsed and tokenised, which bounds their memory

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, exception_handlers={Refusal: self._refuse, HTTPException: self._refuse})
        app.get("/health")(self.health)
        guarded = APIRouter(dependencies=[Depends(self._check_access)])
        guarded.get("/metrics")(self.metrics)
        guarded.get("/v1/models")(self.models)
        guarded.get("/v1/models/{name:path}")(self.model)
        guarded.post("/v1/chat/completions")(self.chat)
        guarded.post("/v1/completions")(self.completions)
        app.include_router(guarded)
        return app

    async def health(self) -> Response:
        try:
            check_unchanged(self._service.model.provenance.checkpoint)
        except PagemoeError:  # its message has a path, and this route needs no key
            return JSONResponse({"status": "unhealthy", "reason": "the model's files have changed"}, status_code=503)
        return JSONResponse({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._card]})

    async def model(self, name: str) -> Response:
        self._check_name(name)
        return JSONResponse(self._card)

    async def chat(self, request: Request) -> Response:
        return await self._start(ChatRequest, request)

    async def completions(self, request: Request) -> Response:
        return await self._start(CompletionRequest, request)

    async def _start(self, kind: type[ChatRequest | CompletionRequest], request: Request) -> Response:
        scheduler, loop = self._service.scheduler, asyncio.get_running_loop()

        def prepare(body: bytes) -> Exchange:
            parsed: Any = parse(kind, body)
            self._check_name(parsed.model or self._name)
            return Exchange(self._service, self._name, parsed, loop)

        try:
            scheduler.check_room(1)
            exchange = await loop.run_in_executor(self._preparer, prepare, await _read_body(request))
            scheduler.submit(exchange.sequences)
        except Refusal:
            raise
        except Busy as error:
            raise Refusal(429, str(error), code="queue_full") from None
        except PagemoeError as error:
            code = "context_length_exceeded" if isinstance(error, TooLong) else None
            raise Refusal(400, str(error), code=code) from None
        except Exception as error:
            raise _failure(error) from None
        return _Answer(exchange, self._metrics)

    async def _check_access(self, request: Request) -> None:
        if objection := self._access.objection(request.headers):
            status, message, code = objection
            raise Refusal(status, message, code=code)

    def _check_name(self, name: str) -> None:
        if name != self._name:
            message = f"there is no model {name[:100]!r}; this server has {self._name!r}"
            raise Refusal(404, message, code="model_not_found", param="model")

    async def _refuse(self, _: Request, error: Any) -> Response:
        if isinstance(error, HTTPException):  # an unknown path or method
            return JSONResponse(Refusal(error.status_code, error.detail).body, error.status_code, error.headers)
        self._metrics.requests.labels(error.status).inc()
        return JSONResponse(error.body, error.status, _HEADERS.get(error.status))


class _Answer(Response):
    """Sends an exchange's answer. Its sequences, even queued ones, are cancelled as soon as the client goes."""

    def __init__(self, exchange: Exchange, metrics: Metrics) -> None:
        super().__init__()
        self._exchange, self._metrics, self._status = exchange, metrics, 200

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._exchange.request.stream:
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                async for data in self._events():
                    await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": True})
                await send({"type": "http.response.body"})
            else:
                await Response(await self._whole(), self._status, media_type="application/json")(scope, receive, send)
        except OSError:  # how some releases of uvicorn tell of a client that has gone
            self._status = 499
        finally:
            watcher.cancel()
            self._exchange.cancel()
            self._metrics.requests.labels(self._status).inc()
            for sequence in self._exchange.sequences:
                if sequence.generated:
                    self._metrics.first_token.observe(sequence.first_token_seconds)

    async def _whole(self) -> str:
        try:
            return json.dumps(await self._exchange.whole())
        except Exception as error:
            return self._failed(error)

    async def _events(self) -> AsyncIterator[str]:
        try:
            async for chunk in self._exchange.chunks():
                yield json.dumps(chunk)
        except Exception as error:  # the status has been sent, so the error goes in the stream
            yield self._failed(error)
        yield "[DONE]"

    def _failed(self, error: Exception) -> str:
        refusal = error if isinstance(error, Refusal) else _failure(error)
        self._status = refusal.status
        return json.dumps(refusal.body)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._exchange.cancel()


async def _read_body(request: Request) -> bytes:
    too_large, body = Refusal(413, f"the body is over {BODY_BYTES // MIB} MiB", code="body_too_large"), bytearray()
    if int(request.headers.get("content-length", 0)) > BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, f"the body did not arrive within {BODY_SECONDS} s") from None
    except ClientDisconnect:
        raise Refusal(499, "the client has gone") from None
    return bytes(body)


def _failure(error: Exception) -> Refusal:
    """The cause may name files, so only the log gets it."""
    expected = isinstance(error, PagemoeError | OSError)
    _log.error("error: a request failed: %s", error, exc_info=None if expected else error)
    return Refusal(500, "the request failed on the server; its log has the cause")
