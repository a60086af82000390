"""The routes, and a request's life: read its body, wait in line, send the tokens, and notice if the client leaves."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from qworkbench.core.errors import QWorkbenchError, SettingError, TextError, first_line, some
from qworkbench.core.files import decode
from qworkbench.inference.completion import Token
from qworkbench.serve.access import Access
from qworkbench.serve.lightllm import Generate
from qworkbench.serve.model import Exchange, Limits, Served, finished
from qworkbench.serve.openai import ChatCompletion, TextCompletion
from qworkbench.serve.request_queue import QueuedRequest, Refusal, RequestQueue

LONGEST_CAUSE = 400  # a cause may quote a field, and a field may be as long as the body
# A client that is still sending may never see our refusal, so a body is read and dropped up to this many limits.
DRAINED_LIMITS = 32
HUNG_UP = 499
# Whatever watches over a server asks these, and has no key.
HEALTH, READINESS = ("/health", "/healthz"), ("/liveness", "/readiness")

log = logging.getLogger("uvicorn.error")


class Server(uvicorn.Server):
    def __init__(self, served: Served, access: Access | None = None) -> None:
        self.served, self.line, self._access = served, RequestQueue(served), access or Access()
        self._watchers: set[asyncio.Task[None]] = set()
        # No access log: it would go to standard output. A client that does not read cannot delay a stop for long.
        super().__init__(uvicorn.Config(self._app(), log_level="warning", timeout_graceful_shutdown=3))

    async def shutdown(self, *args: Any, **options: Any) -> None:
        await self.line.close()
        await super().shutdown(*args, **options)

    def _app(self) -> FastAPI:
        handlers: Any = dict.fromkeys([404, 405], _no_route)
        app = FastAPI(openapi_url=None, exception_handlers=handlers)
        app.add_middleware(self._guarded)
        routes = {
            "/generate": partial(self._answer, Generate),
            "/generate_stream": partial(self._answer, Generate, streams=True),
            "/": partial(self._answer, Generate, streams=None),
            "/v1/chat/completions": partial(self._answer, ChatCompletion),
            "/v1/completions": partial(self._answer, TextCompletion),
        }
        for path, answer in routes.items():
            app.add_route(path, answer, ["POST"])
        card = {"id": self.served.name, "object": "model", "created": int(time.time()), "owned_by": "qworkbench"}
        facts: dict[str, Any] = {
            **{path: {"message": "Ok"} for path in HEALTH},
            **{path: {"status": "ok"} for path in READINESS},
            "/get_model_name": {"model_name": self.served.name},
            "/v1/models": {"object": "list", "data": [card]},
        }
        for path, fact in facts.items():
            app.add_route(path, partial(_say, fact), ["GET"])
        app.add_route("/v1/models/{name:path}", partial(_describe, card), ["GET"])  # a hub id has a slash
        return app

    def _guarded(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                request = Request(scope, receive)
                try:
                    self._access.check(request.headers, needs_key=scope["path"] not in HEALTH + READINESS)
                except Refusal as refusal:
                    with suppress(Refusal):  # a client that is still sending would not see why
                        await _read_body(request, self.served.limits)
                    return await _refuse(request, refusal.status, str(refusal))(scope, receive, send)
            return await app(scope, receive, send)

        return guarded

    async def _answer(self, dialect: type[Exchange], request: Request, **options: Any) -> Response:
        try:
            body = await _read_body(request, self.served.limits)
            async with self.line.reading(len(body)):
                exchange, headers = await asyncio.to_thread(self._read, dialect, body, **options)
            queued = self.line.join(exchange.completions)
            self._watchers.add(watcher := asyncio.create_task(self._watch(request, queued)))
            watcher.add_done_callback(self._watchers.discard)
            # The status waits for the first token, so that a stream that cannot start is refused like any request.
            answers: list[list[Token]] = [[] for _ in exchange.completions]
            index = await _grow(answers, queued)
            if exchange.streams:
                events = _stream(exchange, answers, index, queued)
                return StreamingResponse(events, 200, {**headers, "Cache-Control": "no-cache"}, "text/event-stream")
            while not finished(answers):
                await _grow(answers, queued)
            return JSONResponse(exchange.whole(answers), headers=headers)
        except Exception as error:
            return _refuse(request, *_explained(error))

    def _read(self, dialect: Any, body: bytes, **options: Any) -> tuple[Exchange, dict[str, str]]:
        """Tokenizing takes a while, so this runs beside the event loop. The headers name what was ignored."""
        text, notices = decode(body, "The body")  # whatever its content type, since `curl -d` calls everything a form
        try:
            fields = dialect.schema.parse(text)
            exchange = dialect(self.served, fields, **options)
        except RecursionError:
            raise SettingError("The body is nested too deeply.", "Check it.") from None
        unread = some([ascii(name[:100])[1:-1] for name in [*fields.unknown, *exchange.ignored]], 12)
        if not (notice := " ".join([*notices, *exchange.notices, *([f"Ignored: {unread}."] if unread else [])])):
            return exchange, {}
        log.warning(notice)
        return exchange, {"X-Notice": notice}

    async def _watch(self, request: Request, queued: QueuedRequest) -> None:
        """A disconnect is also what is received once the reply has been sent, so this always ends."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self.line.leave(queued, Refusal(HUNG_UP, "The client hung up."))


async def _read_body(request: Request, limits: Limits) -> bytes:
    too_large = Refusal(413, f"The body is over the limit of {limits.body_bytes:,} bytes. Shorten the prompt.")
    declared, drained = int(request.headers.get("content-length", 0)), DRAINED_LIMITS * limits.body_bytes
    if declared > (limits.body_bytes if "expect" in request.headers else drained):
        raise too_large
    body, size = bytearray(), 0
    try:
        async with asyncio.timeout(limits.body_seconds):
            async for chunk in request.stream():
                if (size := size + len(chunk)) <= limits.body_bytes:
                    body += chunk
                elif size > drained:
                    break
    except TimeoutError:
        raise Refusal(408, f"The body did not arrive within {limits.body_seconds:g} seconds.") from None
    except ClientDisconnect:
        raise Refusal(HUNG_UP, "The client hung up.") from None
    if size > limits.body_bytes:
        raise too_large
    return bytes(body)


async def _grow(answers: list[list[Token]], queued: QueuedRequest) -> int:
    index, token = await queued.next()
    answers[index].append(token)
    return index


async def _stream(
    exchange: Exchange, answers: list[list[Token]], index: int, queued: QueuedRequest
) -> AsyncIterator[str]:
    try:
        yield exchange.events(answers, index)
        while not finished(answers):
            yield exchange.events(answers, await _grow(answers, queued))
    except Exception as error:
        yield exchange.last_event(*_explained(error))


def _explained(error: Exception) -> tuple[int, str]:
    """The status and the message. What is not the client's doing is logged too."""
    if isinstance(error, Refusal):
        return error.status, str(error)
    if isinstance(error, SettingError | TextError):
        cause = error.cause if len(error.cause) <= LONGEST_CAUSE else f"{error.cause[:LONGEST_CAUSE]}..."
        return 400, f"{cause} {error.remedy}"
    if isinstance(error, QWorkbenchError):
        log.error(str(error))
        return 500, str(error)
    log.error("A request failed.", exc_info=error)
    return 500, f"The server failed at this request: {first_line(error)}. Please report it, with the server's log."


def _refuse(request: Request, status: int, message: str) -> Response:
    dialect = ChatCompletion if request.scope["path"].startswith("/v1/") else Generate
    status, record = dialect.error(status, message)
    return JSONResponse(record, status, {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status))


async def _say(fact: dict[str, Any], request: Request) -> Response:
    return JSONResponse(fact)


async def _describe(card: dict[str, Any], request: Request) -> Response:
    if (name := request.path_params["name"]) != card["id"]:
        return _refuse(request, 404, f"There is no model {name[:100]!r}. This server has only {card['id']!r}.")
    return JSONResponse(card)


async def _no_route(request: Request, error: Any) -> Response:
    routes = "POST to /generate, /generate_stream, /v1/chat/completions or /v1/completions; GET /health or /v1/models."
    return _refuse(request, error.status_code, f"There is no route {request.method} {request.url.path[:100]}. {routes}")
