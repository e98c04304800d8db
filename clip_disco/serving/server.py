"""The `serve` command: a set behind an HTTP API."""

import asyncio
import ipaddress
import logging
import os
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Annotated

import torch
import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from typing_extensions import TypedDict

from clip_disco.config.use import Serving
from clip_disco.errors import DiscoError
from clip_disco.serving.batcher import Batcher
from clip_disco.serving.predictor import Prediction, Predictor
from clip_disco.serving.uploads import Places, decode_uploads, read_uploads

log = logging.getLogger(__name__)

API_KEY = "CLIP_DISCO_API_KEY"  # not a setting, which any user of the machine could read from the process list
MOST_DECODERS = 8
FILE = {"type": "string", "format": "binary"}
FORM = {"type": "object", "properties": {"file": {"type": "array", "items": FILE}}, "required": ["file"]}
BODY = {"required": True, "content": {"multipart/form-data": {"schema": FORM}, "image/*": {"schema": FILE}}}
REFUSALS: dict[int | str, dict[str, str]] = {
    400: {"description": "Not a readable image"},
    401: {"description": "The API key is missing or wrong"},
    408: {"description": "The upload took too long"},
    413: {"description": "Too many bytes, pixels or images"},
    503: {"description": "The queue is full"},
}


class Predictions(TypedDict):
    predictions: list[Prediction]


def serve(location: str, settings: Serving, model: str | None = None) -> None:
    if (api_key := os.environ.get(API_KEY)) is not None and not api_key.strip():
        raise DiscoError(f"{API_KEY} is set but empty. Give it a value, or unset it to serve without a key.")
    predictor = Predictor(location, settings, model=model)
    predictor([torch.zeros(predictor.preprocess.shape, dtype=torch.uint8)])  # the first pass is slow
    is_ipv6 = ":" in settings.host
    with socket.create_server(
        (settings.host, settings.port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET
    ) as listener:
        address, port = listener.getsockname()[:2]
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            log.warning("Anyone who reaches %s can query the model. Set %s to require a key.", address, API_KEY)
        log.info("Serving on http://%s:%d (answer=%s)", f"[{address}]" if is_ipv6 else address, port, settings.answer)
        app = create_app(predictor, settings, api_key and api_key.strip())
        uvicorn.Server(uvicorn.Config(app, log_level="warning", server_header=False)).run([listener])


def create_app(predictor: Predictor, settings: Serving, api_key: str | None) -> FastAPI:
    batcher, places = Batcher(predictor, settings.batch_size), Places(settings.max_queue)
    decoders = ThreadPoolExecutor(min(MOST_DECODERS, torch.get_num_threads()))

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        batching = asyncio.create_task(batcher.run())
        yield
        batching.cancel()
        decoders.shutdown(cancel_futures=True)

    app = FastAPI(title="clip_disco", version=version("clip-disco"), lifespan=lifespan, redoc_url=None)
    keys = [Depends(_key_check(api_key))] if api_key else []

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.post("/predict", dependencies=keys, responses=REFUSALS, openapi_extra={"requestBody": BODY})
    async def predict(request: Request) -> Predictions:
        """Classify the image in the body, or each file of a form. Every image gets a fresh random draw."""
        with places.taken(1):
            files = await read_uploads(request, settings)
            with places.taken(len(files) - 1):
                arguments = (files, predictor.preprocess, settings.max_pixels)
                pixels = await asyncio.get_running_loop().run_in_executor(decoders, decode_uploads, *arguments)
                return {"predictions": await batcher.answer(pixels)}

    return app


def _key_check(api_key: str) -> Callable[..., Awaitable[None]]:
    async def check(
        given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    ) -> None:
        if not given or not secrets.compare_digest(given.credentials.encode("latin-1"), api_key.encode()):
            raise HTTPException(401, "Send the API key as `Authorization: Bearer KEY`", {"WWW-Authenticate": "Bearer"})

    return check
