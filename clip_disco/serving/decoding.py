"""Decode images in threads, with a bound on the pixels in flight."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import torch
from torch import Tensor

from clip_disco.data.images import Preprocess, decode, pixel_count
from clip_disco.errors import DiscoError

MOST_THREADS, NICENESS = 8, 15
SMALL, LARGE = 2_100_000, 16_800_000  # pixels: a frame in full HD, and a phone's photo


def _give_way() -> None:
    """Or a stream of huge images would take a whole core from the model."""
    if sys.platform == "linux":  # elsewhere this would slow the whole process, and not one thread
        os.nice(NICENESS)


class Decoders:
    """Each size has its own threads: a small image never waits for a huge one, and one huge one is held at a time."""

    def __init__(self, preprocess: Preprocess, max_pixels: float) -> None:
        self._preprocess, self._max_pixels, threads = preprocess, max_pixels, torch.get_num_threads()
        sizes = {SMALL: min(threads, MOST_THREADS), LARGE: min(threads, 2), float("inf"): 1}
        self._lanes = {
            most: ThreadPoolExecutor(count, initializer=_give_way if most > LARGE else None)
            for most, count in sizes.items()
        }

    async def read(self, stored: dict[str, Any], name: str = "") -> Tensor | DiscoError:
        """uint8 pixels. Once cancelled, an image that is still waiting is never decoded."""
        pixels = await asyncio.wrap_future(self._lanes[SMALL].submit(pixel_count, stored))
        # One that is past the limit is refused from its header, so it need not wait for its like.
        lane = next(lane for most, lane in self._lanes.items() if pixels <= most or pixels > self._max_pixels)
        return await asyncio.wrap_future(lane.submit(self._decode, stored, name))

    def _decode(self, stored: dict[str, Any], name: str) -> Tensor | DiscoError:
        try:
            return decode(stored, self._preprocess, name, self._max_pixels)
        except DiscoError as error:
            return type(error)(str(error))  # without its traceback, which holds the pixels

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for lane in self._lanes.values():
            lane.shutdown(cancel_futures=True)
