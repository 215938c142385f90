"""The server's routes."""

from asyncio import wrap_future
from base64 import b64encode
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import fastapi
import jinja2
import uvicorn
from fastapi import FastAPI, Query, Request, Response, UploadFile
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi_offline import FastAPIOffline

from common.core.errors import LockstepError, UserError, WrongInput
from common.data.files.listing import File, Unreadable
from common.data.service import MOST_SHOWN, Service, Uploads
from common.models.exported import Exported
from common.tools.serving.batching import Batcher
from common.tools.serving.guard import Guard, Limits

HERE = Path(__file__).parent
POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; "
    "img-src data:; media-src data:; base-uri 'none'; frame-ancestors 'none'"
)
NO_TELEMETRY = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
LONGEST_NAME, SECONDS_TO_FINISH = 255, 20

Files = Annotated[list[UploadFile], fastapi.File(description="The examples. It may be repeated.")]
Targets = Annotated[
    list[UploadFile] | None, fastapi.File(description="For `vae`: recordings of the target voice.")
]
Force = Annotated[bool, Query(description="Take series that are unlike the training data too.")]


def make_server(service: Service, saved: Exported[Any], limits: Limits) -> uvicorn.Server:
    app = Guard(make_app(service, saved.config.recipe, saved.about["step"]), limits)
    options: dict[str, Any] = {"log_level": "error", "lifespan": "off", "ws": "none"}
    return uvicorn.Server(
        uvicorn.Config(app, timeout_graceful_shutdown=SECONDS_TO_FINISH, **options)
    )


def make_app(service: Service, recipe: str, step: int) -> FastAPI:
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

    @app.post("/predict")
    async def predict(file: Files, target: Targets = None, force: Force = False) -> Response:
        """Answer with a list that has an object for each example, as an export prints them."""
        return JSONResponse(await wrap_future(batcher.submit(await _uploads(file, target, force))))

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        text = templates.get_template("page.html").render(recipe=recipe, service=service)
        return HTMLResponse(text, headers={"Content-Security-Policy": POLICY})

    @app.get("/page.js", include_in_schema=False)
    async def script() -> Response:
        return Response((HERE / "page.js").read_bytes(), media_type="text/javascript")

    @app.post("/cards", include_in_schema=False)
    async def cards(file: Files, target: Targets = None, force: Force = False) -> Response:
        if len(file) > MOST_SHOWN:
            raise WrongInput(f"The page takes {MOST_SHOWN} files at a time. The API takes more.")
        job = batcher.submit(await _uploads(file, target, force), is_for_page=True)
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
