"""The server: what a request must pass, its routes, and the one thread that runs the model."""

import threading
import time
from asyncio import wrap_future
from base64 import b64decode, b64encode
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from secrets import compare_digest
from typing import Annotated, Any

import fastapi
import jinja2
import uvicorn
from fastapi import FastAPI, Query, Request, Response, UploadFile
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi_offline import FastAPIOffline
from starlette.datastructures import URL, Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from common.core.errors import LockstepError, UserError, WrongInput
from common.data.files.listing import File, Unreadable
from common.data.service import MAX_SHOWN, Service, Uploads
from common.models.exported import Exported
from common.models.prediction import silently

# What a request must pass before its body is read: the token, its size, and room to wait.


@dataclass(frozen=True)
class Limits:
    """What the server accepts."""

    host: str
    token: str | None
    max_bytes: int
    max_waiting: int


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


# One thread does the model's work, and takes requests that arrive together as one batch.

MAX_EXAMPLES = 256
PATIENCE, LONGEST_WAIT_SECONDS = 0.25, 0.05
"""The last batch's clients are waited for, for this fraction of its time."""


@dataclass(frozen=True)
class Job:
    """A request that waits for the model."""

    uploads: Uploads
    is_for_page: bool
    result: Future[Any] = field(default_factory=Future)


class Batcher:
    """Runs the model in one thread, on the requests that arrive together."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.jobs = SimpleQueue[Job]()
        threading.Thread(target=self._work, name="model", daemon=True).start()

    def submit(self, uploads: Uploads, is_for_page: bool = False) -> Future[Any]:
        """Queue a request, and return its future result."""
        self.jobs.put(job := Job(uploads, is_for_page))
        return job.result

    def _work(self) -> None:
        clients = 1
        seconds = 0.0
        with silently():
            while True:
                clients, seconds = self._turn(clients, seconds)

    def _turn(self, clients: int, seconds: float) -> tuple[int, float]:
        """Answer one batch. Return how many clients there seem to be, and the time that it took."""
        batch = list[tuple[Job, list[Any]]]()
        count = 0
        job = self.jobs.get()
        patience = min(LONGEST_WAIT_SECONDS, PATIENCE * seconds)
        with suppress(Empty):
            while True:
                if examples := self._read(job):
                    batch.append((job, examples))
                if not batch or (count := count + len(examples)) >= MAX_EXAMPLES:
                    break
                job = self.jobs.get(block=len(batch) < clients, timeout=patience)
        started = time.monotonic()
        answers = self._answers(batch)
        clients = len(batch) + self.jobs.qsize()
        seconds = time.monotonic() - started
        for (job, _), answer in zip(batch, answers, strict=True):
            _settle(job, answer)
        return clients, seconds

    def _read(self, job: Job) -> list[Any]:
        """Return a job's examples, or settle it and return none."""
        if not job.result.set_running_or_notify_cancel():
            return []
        work = self.service.show if job.is_for_page else self.service.read
        outcome = _attempt(work, job.uploads)
        if job.is_for_page or isinstance(outcome, Exception) or not outcome:
            _settle(job, outcome)
            return []
        return outcome

    def _answers(self, batch: list[tuple[Job, list[Any]]]) -> list[Any]:
        """Return each job's answers or its error. One job's fault does not reach the others."""
        if len(batch) > 1:
            together = _attempt(
                self.service.answer, [e for _, request_examples in batch for e in request_examples]
            )
            if not isinstance(together, Exception):
                answers = iter(together)
                return [[next(answers) for _ in request_examples] for _, request_examples in batch]
        return [_attempt(self.service.answer, request_examples) for _, request_examples in batch]


def _attempt(function: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return function(argument)
    except Exception as error:
        return error


def _settle(job: Job, outcome: Any) -> None:
    if isinstance(outcome, Exception):
        job.result.set_exception(outcome)
    else:
        job.result.set_result(outcome)


# The server's routes.

HERE = Path(__file__).parent
POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; "
    "img-src data:; media-src data:; base-uri 'none'; frame-ancestors 'none'"
)
NO_TELEMETRY = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
LONGEST_NAME = 255
SECONDS_TO_FINISH = 20

Files = Annotated[list[UploadFile], fastapi.File(description="The examples. It may be repeated.")]
Targets = Annotated[
    list[UploadFile] | None, fastapi.File(description="For `vae`: recordings of the target voice.")
]
AnyFiles = Annotated[list[UploadFile] | None, fastapi.File(description="Pictures to search by.")]
Texts = Annotated[
    list[str] | None, fastapi.Form(description="A description to search by. It may be repeated.")
]
Force = Annotated[bool, Query(description="Take series that are unlike the training data too.")]


def make_server(service: Service, saved: Exported[Any], limits: Limits) -> uvicorn.Server:
    """Return the guarded server for a model."""
    app = Guard(make_app(service, saved.config.recipe, saved.about["step"]), limits)
    options: dict[str, Any] = {"log_level": "error", "lifespan": "off", "ws": "none"}
    return uvicorn.Server(
        uvicorn.Config(app, timeout_graceful_shutdown=SECONDS_TO_FINISH, **options)
    )


def make_app(service: Service, recipe: str, step: int) -> FastAPI:
    """Return the routes: the page and the HTTP API."""
    app = FastAPIOffline(
        title=f"Lockstep {recipe}",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        telemetry=NO_TELEMETRY,
    )
    batcher = Batcher(service)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE), autoescape=True, trim_blocks=True
    )
    templates.filters["base64"] = lambda content: b64encode(content).decode()

    @app.exception_handler(LockstepError)
    @app.exception_handler(Unreadable)
    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, Unreadable):
            return JSONResponse({"detail": f"A file {error}."}, 400)
        return JSONResponse({"detail": str(error)}, 400 if isinstance(error, UserError) else 500)

    @app.get("/health")
    async def health() -> dict[str, str | int]:
        """Say that the model is loaded, and which it is."""
        return {"status": "ok", "recipe": recipe, "step": step}

    async def of_files(file: Files, target: Targets = None, force: Force = False) -> Uploads:
        return await _uploads(file, target, force)

    async def of_queries(file: AnyFiles = None, text: Texts = None) -> Uploads:
        texts = [words for words in text or () if words.strip()]
        if not (file or texts) or len(texts) > MAX_EXAMPLES:
            raise WrongInput(f"Give a picture as `file`, or up to {MAX_EXAMPLES} texts as `text`.")
        return replace(await _uploads(file or (), None, False), texts=texts)

    given = fastapi.Depends(of_queries if getattr(service, "takes_text", False) else of_files)

    @app.post("/predict")
    async def predict(uploads: Uploads = given) -> Response:
        """Answer with a list that has an object for each example, as an export prints them."""
        return JSONResponse(await wrap_future(batcher.submit(uploads)))

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        text = templates.get_template("page.html").render(recipe=recipe, service=service)
        return HTMLResponse(text, headers={"Content-Security-Policy": POLICY})

    @app.get("/page.js", include_in_schema=False)
    async def script() -> Response:
        return Response((HERE / "page.js").read_bytes(), media_type="text/javascript")

    @app.post("/cards", include_in_schema=False)
    async def cards(uploads: Uploads = given) -> Response:
        if len(uploads.files) + len(uploads.texts) > MAX_SHOWN:
            raise WrongInput(f"The page takes {MAX_SHOWN} files at a time. The API takes more.")
        job = batcher.submit(uploads, is_for_page=True)
        text = templates.get_template("cards.html").render(cards=await wrap_future(job))
        return HTMLResponse(text, headers={"Content-Security-Policy": POLICY})

    return app


async def _uploads(
    files: Sequence[UploadFile], targets: Sequence[UploadFile] | None, force: bool
) -> Uploads:
    async def at_hand(upload: UploadFile) -> File:
        name = (upload.filename or "upload")[-LONGEST_NAME:]
        return File(name, name, "", partial(bytes, await upload.read()))

    return Uploads(
        [await at_hand(f) for f in files], [await at_hand(f) for f in targets or ()], force
    )
