"""Close connections that send nothing, and drop the work of clients that have left."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from fastapi import HTTPException, Request
from uvicorn.protocols.http.h11_impl import H11Protocol

CLIENT_LEFT = 499  # as nginx logs it


class Impatient(H11Protocol):
    """uvicorn times only the silence after a response. This also ends a connection whose request never begins."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._look_later()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def _look_later(self) -> None:
        is_idle = self.cycle is None or self.cycle.response_complete
        self._next_look = self.loop.call_later(self.timeout_keep_alive, self._look, is_idle, self.cycle)

    def _look(self, was_idle: bool, cycle: Any) -> None:
        if was_idle and self.cycle is cycle:
            self.transport.abort()
        else:
            self._look_later()


async def while_connected[Result](request: Request, work: Coroutine[Any, Any, Result]) -> Result:
    """For a request whose body has been read, so that the next thing to hear of it is its end."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise HTTPException(CLIENT_LEFT, "The client has left")
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
