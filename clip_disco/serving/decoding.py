"""Decode images in threads, with a bound on the pixels in flight."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import torch
from torch import Tensor

from clip_disco.data.images import Preprocess, TooManyPixels, decode
from clip_disco.errors import DiscoError

MOST_THREADS = 8
SMALL, LARGE = 2_100_000, 16_800_000  # pixels: a frame in full HD, and a phone's photo


class Decoders:
    """Each size has its own threads: a small image never waits for a huge one, and one huge one is held at a time."""

    def __init__(self, preprocess: Preprocess, max_pixels: float) -> None:
        self._preprocess, self._max_pixels, threads = preprocess, max_pixels, torch.get_num_threads()
        sizes = {SMALL: min(threads, MOST_THREADS), LARGE: min(threads, 2), float("inf"): 1}
        self._lanes = {most: ThreadPoolExecutor(count) for most, count in sizes.items()}

    async def read(self, stored: dict[str, Any], name: str = "") -> Tensor | DiscoError:
        """uint8 pixels. Once cancelled, an image that is still waiting is never decoded."""
        for most, lane in self._lanes.items():  # a lane reads only the header of an image that is too large for it
            found = await asyncio.wrap_future(lane.submit(self._decode, stored, name, min(most, self._max_pixels)))
            if not isinstance(found, TooManyPixels):
                break
        return found

    def _decode(self, stored: dict[str, Any], name: str, max_pixels: float) -> Tensor | DiscoError:
        try:
            return decode(stored, self._preprocess, name, max_pixels)
        except DiscoError as error:
            return type(error)(str(error))  # without its traceback, which holds the pixels

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for lane in self._lanes.values():
            lane.shutdown(cancel_futures=True)
