"""The `serve` command: a set behind an HTTP API."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Annotated, Any, TypedDict

import torch
import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from redis import RedisError
from torch import Tensor

from clip_disco.config.use import Serving
from clip_disco.data.images import TooManyPixels
from clip_disco.guard.journal import Unavailable
from clip_disco.loading import saved_digest
from clip_disco.serving.batcher import Batcher
from clip_disco.serving.connections import Impatient, while_connected
from clip_disco.serving.decoding import Decoders
from clip_disco.serving.keys import API_KEY, Caller, Keys, secret_from_environment
from clip_disco.serving.monitoring import Metrics, Monitor
from clip_disco.serving.predictor import Prediction, Predictor
from clip_disco.serving.service import REDIS_URL, REFUSED, Failure, Reply, Service
from clip_disco.serving.uploads import Room, read_uploads

log = logging.getLogger(__name__)

FILE = {"type": "string", "format": "binary"}
FORM = {"type": "object", "properties": {"file": {"type": "array", "items": FILE}}, "required": ["file"]}
BODY = {"required": True, "content": {"multipart/form-data": {"schema": FORM}, "image/*": {"schema": FILE}}}
REFUSALS: dict[int | str, dict[str, str]] = {
    400: {"description": "Not a readable image"},
    401: {"description": "The API key is missing or wrong"},
    408: {"description": "The upload took too long"},
    413: {"description": "Too many bytes, pixels or images"},
    429: {"description": "The quota is used up, or too many images like this one have been sent"},
    503: {"description": "The queue is full, or the guard's memory cannot be reached"},
}


class Predictions(TypedDict):
    predictions: list[Prediction | Failure]


def serve(location: str, settings: Serving, model: str | None = None) -> None:
    keys, redis_url = Keys(settings, secret_from_environment(API_KEY)), secret_from_environment(REDIS_URL)
    predictor = Predictor(location, settings, model=model)
    predictor([torch.zeros(predictor.preprocess.shape, dtype=torch.uint8)])  # the first pass is slow
    app, is_ipv6 = create_app(Service(predictor, settings, redis_url), settings, keys), ":" in settings.host
    with socket.create_server(
        (settings.host, settings.port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET
    ) as listener:
        address, port = listener.getsockname()[:2]
        if not keys and not ipaddress.ip_address(address).is_loopback:
            log.warning("Anyone who reaches %s can query the model. Set %s to require a key.", address, API_KEY)
        log.info("Serving on http://%s:%d (answer=%s)", f"[{address}]" if is_ipv6 else address, port, settings.answer)
        http_server(app, settings).run([listener])


def http_server(app: Any, settings: Serving) -> uvicorn.Server:
    options: dict[str, Any] = {"http": Impatient, "ws": "none", "timeout_keep_alive": settings.idle_seconds}
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", server_header=False, **options))


def create_app(service: Service, settings: Serving, keys: Keys) -> FastAPI:
    batcher, decoders = (
        Batcher(service, settings.batch_size),
        Decoders(service.predictor.preprocess, settings.max_pixels),
    )
    places, room, metrics = Room(settings.max_queue), Room(settings.max_queue_bytes), Metrics()
    metrics.queued.set_function(lambda: places.used)
    metrics.remembered.set_function(lambda: len(service.guard.memory) if service.guard else 0)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with decoders:
            batching = asyncio.create_task(batcher.run())
            yield
            batching.cancel()

    app = FastAPIOffline(title="clip_disco", version=version("clip-disco"), lifespan=lifespan, redoc_url=None)
    app.add_middleware(Monitor, metrics=metrics, has_log=settings.access_log)
    for error in (Unavailable, RedisError):
        app.add_exception_handler(error, _unavailable)
    about: dict = {
        "set": saved_digest(service.predictor.model.folder),
        "version": app.version,
        "guard": bool(service.guard),
    }

    async def identify(
        request: Request, given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
    ) -> Caller:
        caller = keys.caller(given.credentials if given else None, request.client.host if request.client else "")
        request.state.caller = caller.name
        return caller

    @app.get("/health")
    async def health() -> dict[str, str | bool]:
        if service.redis:
            await asyncio.to_thread(service.redis.ping)
        return {"status": "ok", **about}

    @app.get("/metrics", response_class=Response)
    async def show_metrics(caller: Annotated[Caller, Depends(identify)]) -> Response:
        if not caller.reads_metrics:
            raise HTTPException(403, "This key may not read the metrics")
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def answer(files: list[bytes], caller: Caller) -> list[Reply]:
        decoded = [await decoders.read({"bytes": file, "path": None}, f"number {n}") for n, file in enumerate(files, 1)]
        replies = iter(await batcher.answer([(item, caller) for item in decoded if isinstance(item, Tensor)]))
        return [next(replies) if isinstance(item, Tensor) else _unreadable(item) for item in decoded]

    @app.post("/predict", responses=REFUSALS, openapi_extra={"requestBody": BODY})
    async def predict(
        request: Request, response: Response, caller: Annotated[Caller, Depends(identify)]
    ) -> Predictions:
        """Classify the image in the body, or each file of a form. A file that fails gets an `error` in its place."""
        with places.share() as take_places, room.share() as take_bytes:
            take_places(1)
            files = await read_uploads(request, settings, take_bytes)
            take_places(len(files) - 1)
            if caller.quotas:
                await asyncio.to_thread(service.quotas.charge, caller, len(files))
            replies = await while_connected(request, answer(files, caller))
        request.state.outcomes = [reply.outcome for reply in replies]
        headers = service.retry_after if REFUSED in replies else {}
        contents: list[Any] = [reply.content for reply in replies]
        if all("error" in content for content in contents):
            failure = max(contents, key=lambda content: content["status"])
            raise HTTPException(failure["status"], failure["error"], headers)
        response.headers.update(headers)
        return {"predictions": contents}

    return app


def _unreadable(error: Exception) -> Reply:
    return Reply("unreadable", Failure(error=str(error), status=413 if isinstance(error, TooManyPixels) else 400))


def _unavailable(request: Request, error: Exception) -> Response:
    """Answering without counting would let an attacker in whenever he can bring the store down."""
    log.error("%s", error)
    return JSONResponse(
        {"detail": "The server cannot count queries now. Try again shortly."}, 503, {"Retry-After": "5"}
    )
