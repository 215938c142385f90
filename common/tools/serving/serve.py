"""The command `lockstep serve`."""

import ipaddress
import signal
import socket
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from common.api import load_predictor
from common.cli.catalogue import RecipeFile
from common.cli.commands import Run
from common.core.console import notice
from common.core.errors import UserError, missing_extra
from common.data.service import Service
from common.embedding.inference import EmbeddingPredictor
from common.embedding.service import EmbeddingService, Gallery
from common.methods.captioning.inference import CaptionPredictor
from common.methods.captioning.service import CaptionService
from common.methods.classifier.inference import ClassifierPredictor
from common.methods.classifier.service import ClassifierService
from common.methods.vae.inference import VoicePredictor
from common.methods.vae.service import VoiceService
from common.models.own_network import FilePredictor
from common.tools.serving.own_recipe import OwnService


def serve(
    run: Run,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    host: Annotated[str, Option(help="Any address but loopback needs a token.")] = "127.0.0.1",
    token: Annotated[
        str | None, Option(envvar="LOCKSTEP_TOKEN", help="What the page and the API demand.")
    ] = None,
    gallery: Annotated[Path | None, Option(help="An index of this model, to search.")] = None,
    max_upload_mb: Annotated[float, Option(min=0, help="The size of one request.")] = 50,
    max_waiting: Annotated[int, Option(min=1, help="More requests at once are refused.")] = 32,
    script: RecipeFile = None,
) -> None:
    """Open a page and an HTTP API on which anyone can try a model."""
    try:
        from common.tools.serving.app import make_server
        from common.tools.serving.guard import Limits
    except ImportError as error:
        raise missing_extra("serve", error.name or "FastAPI", "serve") from None
    with _bound(host, port, bool(token)) as listener:
        predictor = load_predictor(run, script)
        if remark := predictor.exported.remark:
            notice(remark)
        limits = Limits(host, token, round(max_upload_mb * 1e6), max_waiting)
        server = make_server(service_of(predictor, gallery), predictor.exported, limits)
        for number in (signal.SIGINT, signal.SIGTERM):  # which uvicorn raises again when it is done
            signal.signal(number, server.handle_exit)
        address = f"[{host}]" if ":" in host else host
        notice(f"Serving {run} at http://{address}:{listener.getsockname()[1]}/ (Ctrl-C stops it).")
        server.run([listener])
    notice("Stopped.")


def _bound(host: str, port: int, has_token: bool) -> socket.socket:
    if not (has_token or _is_loopback(host)):
        raise UserError(
            f"--host {host} lets other machines in, and so needs a token. Set LOCKSTEP_TOKEN to a "
            "long secret, or give --token."
        )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UserError(
            f"Port {port} of {host} cannot be opened ({error.strerror}). Give another --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def service_of(predictor: Any, gallery: Path | None = None) -> Service:
    """Return what serves this predictor."""
    if isinstance(predictor, EmbeddingPredictor):
        digest = vars(predictor)["exported"].digest
        return EmbeddingService(predictor, Gallery(gallery, digest) if gallery else None)
    if gallery:
        raise UserError("--gallery is for retrieval and moco. Leave it out.")
    if isinstance(predictor, ClassifierPredictor):
        return ClassifierService(predictor)
    if isinstance(predictor, CaptionPredictor):
        return CaptionService(predictor)
    if isinstance(predictor, VoicePredictor):
        return VoiceService(predictor)
    if isinstance(predictor, FilePredictor):
        return OwnService(predictor)
    raise UserError("serve does not know this predictor. Make the recipe's with `file_predictor`.")
