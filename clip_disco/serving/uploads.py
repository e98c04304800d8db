"""Take the images out of a request, refusing quickly whatever is past the server's limits."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager

from fastapi import HTTPException, Request
from python_multipart.exceptions import FormParserError
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from clip_disco.config.use import Serving


class Room:
    """For the images, or their bytes, that are being uploaded, decoded or answered. It bounds the server's memory."""

    def __init__(self, size: int) -> None:
        self.size, self.used = size, 0

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """A function with which one request takes more. All of it is given back at the end."""
        taken = 0

        def take(count: int) -> None:
            nonlocal taken
            if self.used + count > self.size:
                raise HTTPException(503, "The queue is full. Try again shortly.", {"Retry-After": "1"})
            self.used, taken = self.used + count, taken + count

        try:
            yield take
        finally:
            self.used -= taken


class _WholeForm(MultiPartParser):
    """Starlette takes a form that breaks off for a whole one, with its last file cut short."""

    has_ended = False

    def on_end(self) -> None:
        self.has_ended = True


async def read_uploads(request: Request, limits: Serving, take_bytes: Callable[[int], None]) -> list[bytes]:
    """The body itself, or the files of a multipart form."""
    try:
        async with asyncio.timeout(limits.upload_seconds):
            chunks = _limited(request, min(limits.max_bytes, limits.max_queue_bytes), take_bytes)
            if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                return [b"".join([chunk async for chunk in chunks])]
            most = min(limits.max_batch, limits.max_queue)
            parser = _WholeForm(request.headers, chunks, max_files=most, max_fields=most)  # type: ignore[arg-type]
            form = await parser.parse()
    except TimeoutError:
        raise HTTPException(408, f"The upload took over {limits.upload_seconds:g} seconds") from None
    except ClientDisconnect:
        raise HTTPException(400, "The upload was cut off") from None
    except (MultiPartException, FormParserError) as error:
        message = getattr(error, "message", str(error))
        raise HTTPException(413 if message.startswith("Too many") else 400, message) from None
    files = [await value.read() for _, value in form.multi_items() if isinstance(value, UploadFile)]
    await form.close()
    if not parser.has_ended:
        raise HTTPException(400, "The form is cut short: its closing boundary is missing")
    if not files:
        raise HTTPException(400, "The form holds no file")
    return files


async def _limited(request: Request, max_bytes: int, take_bytes: Callable[[int], None]) -> AsyncIterator[bytes]:
    too_large = HTTPException(413, f"A request may hold at most {max_bytes} bytes")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    size = 0
    async for chunk in request.stream():
        if (size := size + len(chunk)) > max_bytes:
            raise too_large
        take_bytes(len(chunk))
        yield chunk
