"""What a request must pass before its body is read: the token, its size, and room to wait."""

from base64 import b64decode
from contextlib import suppress
from dataclasses import dataclass
from secrets import compare_digest

from starlette.datastructures import URL, Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


@dataclass(frozen=True)
class Limits:
    host: str
    token: str | None
    most_bytes: int
    most_waiting: int


@dataclass
class Guard:
    app: ASGIApp
    limits: Limits
    waiting: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if refusal := self._refusal(scope):
            return await refusal(scope, receive, send)
        is_work = scope["method"] == "POST"
        self.waiting += is_work
        try:  # that also holds for a body which does not announce its size
            await RequestBodyLimitMiddleware(self.app, self.limits.most_bytes)(scope, receive, send)
        finally:
            self.waiting -= is_work

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers, limits = Headers(scope=scope), self.limits
        if limits.token and not compare_digest(_token_in(headers), limits.token.encode()):
            advice = "Give the token: as a bearer token, or in a browser as the password."
            return _refused(401, advice, {"WWW-Authenticate": 'Basic realm="Lockstep"'})
        # Another site's page can have its own name point here, and would then read the answers.
        names = (limits.host, "localhost", "127.0.0.1")
        if not limits.token and URL(scope=scope).hostname not in names:
            return _refused(403, "Without a token, this server answers only as localhost.")
        if int(headers.get("content-length", 0)) > limits.most_bytes:
            size = f"{limits.most_bytes / 1e6:g} MB"
            return _refused(413, f"The upload is over {size}. --max-upload-mb raises that limit.")
        if scope["method"] == "POST" and self.waiting >= limits.most_waiting:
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
