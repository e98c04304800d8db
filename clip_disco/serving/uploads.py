"""Take the images out of a request, refusing quickly whatever is past the server's limits."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from fastapi import HTTPException, Request
from python_multipart.exceptions import FormParserError
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect
from torch import Tensor

from clip_disco.config.use import Serving
from clip_disco.data.images import Preprocess, TooManyPixels, decode
from clip_disco.errors import DiscoError


class Places:
    """Room for the images that are being uploaded, decoded or answered. It bounds the server's memory."""

    def __init__(self, count: int) -> None:
        self.free = count

    @contextmanager
    def taken(self, count: int) -> Iterator[None]:
        if count > self.free:
            raise HTTPException(503, "The queue is full. Try again shortly.", {"Retry-After": "1"})
        self.free -= count
        try:
            yield
        finally:
            self.free += count


async def read_uploads(request: Request, limits: Serving) -> list[bytes]:
    """The body itself, or the files of a multipart form."""
    try:
        async with asyncio.timeout(limits.upload_seconds):
            chunks = _limited(request, limits.max_bytes)
            if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                return [b"".join([chunk async for chunk in chunks])]
            most = min(limits.max_batch, limits.max_queue)
            form = await MultiPartParser(request.headers, chunks, max_files=most, max_fields=most).parse()  # type: ignore[arg-type]
    except TimeoutError:
        raise HTTPException(408, f"The upload took over {limits.upload_seconds:g} seconds") from None
    except ClientDisconnect:
        raise HTTPException(400, "The upload was cut off") from None
    except (MultiPartException, FormParserError) as error:
        message = getattr(error, "message", str(error))
        raise HTTPException(413 if message.startswith("Too many") else 400, message) from None
    files = [await value.read() for _, value in form.multi_items() if isinstance(value, UploadFile)]
    await form.close()
    if not files:
        raise HTTPException(400, "The form holds no file")
    return files


async def _limited(request: Request, max_bytes: int) -> AsyncIterator[bytes]:
    too_large = HTTPException(413, f"A request may hold at most {max_bytes} bytes")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    size = 0
    async for chunk in request.stream():
        if (size := size + len(chunk)) > max_bytes:
            raise too_large
        yield chunk


def decode_uploads(files: list[bytes], preprocess: Preprocess, max_pixels: int) -> list[Tensor]:
    try:
        return [
            decode({"bytes": file, "path": None}, preprocess, f"number {n}", max_pixels)
            for n, file in enumerate(files, 1)
        ]
    except DiscoError as error:
        raise HTTPException(413 if isinstance(error, TooManyPixels) else 400, str(error)) from None
