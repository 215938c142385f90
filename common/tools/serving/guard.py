"""What a request must pass: the token, its size, room to wait, and an upload that goes on."""

import asyncio
import time
from base64 import b64decode
from contextlib import suppress
from dataclasses import dataclass
from secrets import compare_digest

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.datastructures import URL, Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

SLOWEST_BYTES_A_SECOND = 2000


@dataclass(frozen=True)
class Limits:
    """What the server accepts."""

    host: str
    token: str | None
    max_bytes: int
    max_waiting: int
    patience_seconds: float = 30
    """How long an upload may stall."""


@dataclass
class Guard:
    """Refuses a request before its body is read, by its host, token, size, or a full queue."""

    app: ASGIApp
    limits: Limits
    waiting: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if refusal := self._refusal(scope):
            return await refusal(scope, receive, send)
        is_work = scope["method"] == "POST"
        self.waiting += is_work
        receive = _while_it_flows(receive, self.limits.patience_seconds)
        try:  # that also holds for a body which does not announce its size
            await RequestBodyLimitMiddleware(self.app, self.limits.max_bytes)(scope, receive, send)
        finally:
            self.waiting -= is_work

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        limits = self.limits
        if limits.token and not compare_digest(_token_in(headers), limits.token.encode()):
            advice = "Give the token: as a bearer token, or in a browser as the password."
            return _refused(401, advice, {"WWW-Authenticate": 'Basic realm="Lockstep"'})
        # Another site's page can have its own name point here, and would then read the answers.
        names = (limits.host, "localhost", "127.0.0.1")
        if not limits.token and URL(scope=scope).hostname not in names:
            return _refused(403, "Without a token, this server answers only as localhost.")
        if int(headers.get("content-length", 0)) > limits.max_bytes:
            size = f"{limits.max_bytes / 1e6:g} MB"
            return _refused(413, f"The upload is over {size}. --max-upload-mb raises that limit.")
        if scope["method"] == "POST" and self.waiting >= limits.max_waiting:
            return _refused(503, "Too many requests are waiting. Try again.", {"Retry-After": "1"})
        return None


def _refused(status: int, message: str, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"detail": message}, status, headers)


def _token_in(headers: Headers) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return b64decode(value).partition(b":")[2]
    return value.encode("latin-1") if scheme.lower() == "bearer" else b""


def _while_it_flows(receive: Receive, patience: float) -> Receive:
    """Give up on a body that stalls or trickles, since it holds one of the places to wait."""
    deadline: float | None = time.monotonic() + patience

    async def receive_in_time() -> Message:
        nonlocal deadline
        if deadline is None:
            return await receive()
        try:
            message = await asyncio.wait_for(receive(), deadline - time.monotonic())
        except TimeoutError:
            raise HTTPException(408, "The upload has stalled.", {"Connection": "close"}) from None
        earned = len(message.get("body", b"")) / SLOWEST_BYTES_A_SECOND
        deadline = min(deadline + earned, time.monotonic() + patience)
        if not message.get("more_body"):
            deadline = None
        return message

    return receive_in_time
