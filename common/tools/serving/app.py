"""The server's routes: the HTTP API, its documentation, and the page."""

import asyncio
import json
import re
from base64 import b64encode
from collections.abc import AsyncIterator, Awaitable
from pathlib import Path
from typing import Any

import jinja2
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse
from fastapi_offline import FastAPIOffline
from starlette.requests import ClientDisconnect

from common.core.csv_output import to_csv
from common.core.errors import LockstepError, UserError, WrongInput, first_few
from common.data.service import Failure, Field, Service, Uploads
from common.models.exported import Exported
from common.tools.serving.answering import Part, answer_parts, parts_of
from common.tools.serving.guard import Guard, Limits
from common.tools.serving.parameters import operation_of, read_uploads
from common.tools.serving.workers import Workers

HERE = Path(__file__).parent
POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; "
    "img-src data:; media-src data:; base-uri 'none'; frame-ancestors 'none'"
)
NO_TELEMETRY = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
SECONDS_TO_FINISH = 20
CLIENT_HAS_LEFT = 499
ONLY = Field("only", "The title of the one card to answer again", "text")
OFFER_OF_A_FLAG = re.compile(r",? or (pass|give|check|another) --[a-z][^.]*")
SENTENCE_WITH_A_FLAG = re.compile(r"(?<=\.) [A-Z](?:(?!\. ).)* --[a-z].*?\.(?= |$)")


def make_server(service: Service, saved: Exported[Any], limits: Limits) -> uvicorn.Server:
    """Return the guarded server for a model."""
    app = make_app(service, saved.config.recipe, saved.about["step"], limits.max_bytes)
    options: dict[str, Any] = {"log_level": "error", "lifespan": "off", "ws": "none"}
    return uvicorn.Server(
        uvicorn.Config(Guard(app, limits), timeout_graceful_shutdown=SECONDS_TO_FINISH, **options)
    )


def make_app(service: Service, recipe: str, step: int, max_bytes: int = 50_000_000) -> FastAPI:
    """Return the routes. All their links are relative, so they work behind a proxy's prefix."""
    app = FastAPIOffline(
        title=service.title,
        description=service.about.replace("<", "&lt;").replace("[", "&#91;"),  # it is Markdown
        servers=[{"url": "."}],
        docs_url=None,
        redoc_url=None,
        telemetry=NO_TELEMETRY,
    )
    workers = Workers(service)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE), autoescape=True, trim_blocks=True
    )
    templates.filters["base64"] = lambda content: b64encode(content).decode()
    templates.filters["without_flags"] = without_flags

    @app.exception_handler(LockstepError)
    async def refuse(request: Request, error: Exception) -> Response:
        return JSONResponse({"detail": str(error)}, 400 if isinstance(error, UserError) else 500)

    @app.exception_handler(ClientDisconnect)
    async def forget(request: Request, error: Exception) -> Response:
        return Response(status_code=CLIENT_HAS_LEFT)

    @app.get("/health")
    async def health() -> dict[str, str | int]:
        """Say that the model is loaded, and which it is."""
        return {"status": "ok", "recipe": recipe, "step": step}

    async def answers(uploads: Uploads) -> Response:
        parts = await workers.aside(parts_of, service, uploads)
        found = [o async for part in answer_parts(workers, uploads, parts) for o in part.outcomes]
        if all(isinstance(outcome, Failure) for outcome in found):
            raise WrongInput(first_few([o.message for o in found if isinstance(o, Failure)], 5))
        listed = [
            {"name": o.name, "error": o.message} if isinstance(o, Failure) else o for o in found
        ]
        return await workers.aside(JSONResponse, listed)

    @app.post("/predict", openapi_extra=operation_of(service))
    async def predict(request: Request) -> Response:
        """Answer with a list that has an object for each example. A zip stands for its files."""
        uploads = await read_uploads(request, service.fields, is_for_page=False)
        return await _while_connected(request, answers(uploads))

    def line_of(part: Part) -> dict[str, Any]:
        answered = part.answered
        cards = service.cards(part.name, answered) if answered else []
        tables = service.results(answered) if answered else {}
        return {
            "upload": part.upload,
            "html": templates.get_template("cards.html").render(
                cards=cards, failures=part.failures
            ),
            "answers": len(answered),
            "failures": len(part.failures),
            "tables": [
                [name, to_csv(table.header, ()), to_csv(table.header, table.rows)]
                for name, table in tables.items()
            ],
        }

    async def lines(uploads: Uploads) -> AsyncIterator[str]:
        """Yield JSON lines: how many files there are, and then each one's cards and CSV."""
        (only,) = uploads.get("only", [None])[:1]
        try:
            parts = await workers.aside(parts_of, service, uploads)
            parts = [part for part in parts if only is None or only.startswith(part.name)]
            yield json.dumps({"total": len(parts)}) + "\n"
            async for part in answer_parts(workers, uploads, parts, only):
                yield json.dumps(await workers.aside(line_of, part)) + "\n"
        except LockstepError as error:
            yield json.dumps({"error": without_flags(str(error))}) + "\n"

    @app.post("/cards", include_in_schema=False)
    async def cards(request: Request) -> Response:
        uploads = await read_uploads(request, [*service.fields, ONLY], is_for_page=True)
        headers = {"Content-Security-Policy": POLICY, "X-Accel-Buffering": "no"}
        return StreamingResponse(lines(uploads), headers=headers, media_type="application/x-ndjson")

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        text = templates.get_template("page.html").render(service=service, max_bytes=max_bytes)
        return HTMLResponse(text, headers={"Content-Security-Policy": POLICY})

    @app.get("/{name}.js", include_in_schema=False)
    async def script(name: str) -> Response:
        if name not in ("page", "files", "recording"):
            return Response(status_code=404)
        return Response((HERE / f"{name}.js").read_bytes(), media_type="text/javascript")

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return get_swagger_ui_html(
            openapi_url="openapi.json",
            title="The API",
            swagger_js_url="static-offline-docs/swagger-ui-bundle.js",
            swagger_css_url="static-offline-docs/swagger-ui.css",
            swagger_favicon_url="data:,",
            swagger_ui_parameters={"validatorUrl": None},
        )

    return app


def without_flags(message: str) -> str:
    """Drop a message's advice on command-line flags, which the page does not have."""
    message = SENTENCE_WITH_A_FLAG.sub("", OFFER_OF_A_FLAG.sub("", message))
    return re.sub(r" --(?=[a-z])", " ", message)


async def _while_connected(request: Request, work: Awaitable[Response]) -> Response:
    """Return the work's result, or cancel it as soon as the client leaves."""
    result = asyncio.ensure_future(work)
    leaving = asyncio.ensure_future(request.receive())  # the body is read, so only that can come
    try:
        await asyncio.wait([result, leaving], return_when=asyncio.FIRST_COMPLETED)
        return result.result() if result.done() else Response(status_code=CLIENT_HAS_LEFT)
    finally:
        result.cancel()
        leaving.cancel()
