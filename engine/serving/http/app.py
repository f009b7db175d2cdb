"""The HTTP routes."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from pagemoe.chat.json_values import Json
from pagemoe.chat.prompts import TooLong
from pagemoe.checkpoint.identity import check_unchanged
from pagemoe.pager.errors import PagemoeError
from pagemoe.serving.http.access import Access
from pagemoe.serving.http.answers import Answer
from pagemoe.serving.http.completions import ChatAnswer, CompletionAnswer
from pagemoe.serving.http.exchange import Exchange, render
from pagemoe.serving.http.messages import MessagesAnswer, MessagesRequest
from pagemoe.serving.http.metrics import Metrics
from pagemoe.serving.http.protocol import ChatRequest, CompletionRequest, Parsed, Refusal, parse
from pagemoe.serving.http.responses import ResponsesAnswer, ResponsesRequest
from pagemoe.serving.scheduler import Busy
from pagemoe.serving.service import Service
from pagemoe.units import MIB

BODY_BYTES, BODY_SECONDS = 4 * MIB, 60
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_Open = Callable[[ChatRequest | CompletionRequest], Exchange]
_Result = TypeVar("_Result")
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
        guarded.post("/v1/responses")(self.responses)
        guarded.post("/v1/messages")(self.messages)
        guarded.post("/v1/messages/count_tokens")(self.count_tokens)
        app.include_router(guarded)
        if origins := self._access.origins:
            app.add_middleware(
                CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"]
            )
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
        return await self._start(request, ChatRequest, lambda body, begin: ChatAnswer(begin(body), self._name))

    async def completions(self, request: Request) -> Response:
        return await self._start(
            request, CompletionRequest, lambda body, begin: CompletionAnswer(begin(body), self._name)
        )

    async def responses(self, request: Request) -> Response:
        return await self._start(
            request, ResponsesRequest, lambda body, begin: ResponsesAnswer(begin(body.as_chat()), self._name, body)
        )

    async def messages(self, request: Request) -> Response:
        return await self._start(
            request, MessagesRequest, lambda body, begin: MessagesAnswer(begin(body.as_chat()), self._name)
        )

    async def count_tokens(self, request: Request) -> Response:
        def count(body: MessagesRequest) -> int:
            return len(self._service.prompts.encode(render(self._service, body.as_chat())[0], rendered=True))

        with _refusing():
            return JSONResponse({"input_tokens": await self._prepare(request, MessagesRequest, count)})

    async def _start(
        self, request: Request, kind: type[Parsed], answer_to: Callable[[Parsed, _Open], Answer]
    ) -> Response:
        scheduler, open_exchange = (
            self._service.scheduler,
            partial(Exchange, self._service, loop=asyncio.get_running_loop()),
        )
        with _refusing():
            scheduler.check_room(1)
            answer = await self._prepare(request, kind, lambda body: answer_to(body, open_exchange))
            scheduler.submit(answer.exchange.sequences)
        return _Delivery(answer, self._metrics)

    async def _prepare(self, request: Request, kind: type[Parsed], work: Callable[[Parsed], _Result]) -> _Result:
        def prepare(body: bytes) -> _Result:
            parsed = parse(kind, body)
            self._check_name(parsed.model or self._name)
            return work(parsed)

        return await asyncio.get_running_loop().run_in_executor(self._preparer, prepare, await _read_body(request))

    async def _check_access(self, request: Request) -> None:
        if objection := self._access.objection(request.headers):
            status, message, code = objection
            raise Refusal(status, message, code=code)

    def _check_name(self, name: str) -> None:
        if name != self._name:
            message = f"there is no model {name[:100]!r}; this server has {self._name!r}"
            raise Refusal(404, message, code="model_not_found", param="model")

    async def _refuse(self, request: Request, error: Any) -> Response:
        shape = MessagesAnswer.error if request.url.path.startswith("/v1/messages") else Answer.error
        if isinstance(error, HTTPException):  # an unknown path or method
            return JSONResponse(shape(Refusal(error.status_code, error.detail)), error.status_code, error.headers)
        self._metrics.requests.labels(error.status).inc()
        return JSONResponse(shape(error), error.status, _HEADERS.get(error.status))


class _Delivery(Response):
    """Sends an answer. Its sequences, even queued ones, are cancelled as soon as the client goes."""

    def __init__(self, answer: Answer, metrics: Metrics) -> None:
        super().__init__()
        self._answer, self._exchange, self._metrics, self._status = answer, answer.exchange, metrics, 200

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._exchange.request.stream:
                await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
                async for frame in self._frames():
                    await send({"type": "http.response.body", "body": frame.encode(), "more_body": True})
                await send({"type": "http.response.body", "body": self._answer.closing().encode()})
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

    async def _events(self) -> AsyncIterator[Json | None]:
        """The answer's events, and None after each long silence."""
        for event in self._answer.begin():
            yield event
        async for found in self._exchange.events():
            for added in [None] if found is None else self._answer.add(*found):
                yield added
        for event in self._answer.end():
            yield event

    async def _whole(self) -> str:
        try:
            async for _ in self._events():
                pass
            return json.dumps(self._answer.whole())
        except Exception as error:
            return json.dumps(self._answer.error(self._failed(error)))

    async def _frames(self) -> AsyncIterator[str]:
        try:
            async for event in self._events():
                yield self._answer.keep_alive() if event is None else self._answer.frame(event)
        except Exception as error:  # the status has been sent, so the error goes in the stream
            yield self._answer.failure(self._failed(error))

    def _failed(self, error: Exception) -> Refusal:
        refusal = error if isinstance(error, Refusal) else _failure(error)
        self._status = refusal.status
        return refusal

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._exchange.cancel()


@contextmanager
def _refusing() -> Iterator[None]:
    """Whatever goes wrong before an answer begins, as a `Refusal`."""
    try:
        yield
    except Refusal:
        raise
    except Busy as error:
        raise Refusal(429, str(error), code="queue_full") from None
    except PagemoeError as error:
        raise Refusal(400, str(error), code="context_length_exceeded" if isinstance(error, TooLong) else None) from None
    except Exception as error:
        raise _failure(error) from None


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
