"""Answer the images of many requests together."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

from clip_disco.serving.predictor import Prediction


class Batcher:
    """Each pass takes whatever arrived during the one before, so a lone request never waits for company."""

    def __init__(self, classify: Callable[[Sequence[Tensor]], list[Prediction]], batch_size: int) -> None:
        self._classify, self._batch_size = classify, batch_size
        self._waiting: asyncio.Queue[tuple[Tensor, asyncio.Future[Prediction]]] = asyncio.Queue()

    async def answer(self, pixels: Sequence[Tensor]) -> list[Prediction]:
        futures = [asyncio.get_running_loop().create_future() for _ in pixels]
        for pair in zip(pixels, futures, strict=True):
            self._waiting.put_nowait(pair)
        return await asyncio.gather(*futures)

    async def run(self) -> None:
        """Until cancelled."""
        with ThreadPoolExecutor(1) as model_thread:
            while True:
                batch = [await self._waiting.get()]
                while len(batch) < self._batch_size and not self._waiting.empty():
                    batch.append(self._waiting.get_nowait())
                pixels, futures = zip(*batch, strict=True)
                running = asyncio.get_running_loop().run_in_executor(model_thread, self._classify, pixels)
                await asyncio.wait([running])
                for place, future in enumerate(futures):
                    if future.done():
                        continue  # its request was cancelled
                    if error := running.exception():
                        future.set_exception(error)
                    else:
                        future.set_result(running.result()[place])
