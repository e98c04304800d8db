"""Answer the images of many requests together."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor


class Batcher[Question, Answer]:
    """Each pass takes whatever arrived during the one before, so a lone request never waits for company."""

    def __init__(self, classify: Callable[[Sequence[Question]], Sequence[Answer]], batch_size: int) -> None:
        self._classify, self._batch_size = classify, batch_size
        self._waiting: asyncio.Queue[tuple[Question, asyncio.Future[Answer]]] = asyncio.Queue()

    async def answer(self, questions: Sequence[Question]) -> list[Answer]:
        futures = [asyncio.get_running_loop().create_future() for _ in questions]
        for pair in zip(questions, futures, strict=True):
            self._waiting.put_nowait(pair)
        return await asyncio.gather(*futures)

    async def run(self) -> None:
        """Until cancelled."""
        with ThreadPoolExecutor(1) as model_thread:
            while True:
                batch: list[tuple[Question, asyncio.Future[Answer]]] = []
                while not batch or (len(batch) < self._batch_size and not self._waiting.empty()):
                    pair = await self._waiting.get()
                    batch += [] if pair[1].done() else [pair]  # a client that has left gets no pass
                questions, futures = zip(*batch, strict=True)
                running = asyncio.get_running_loop().run_in_executor(model_thread, self._classify, questions)
                await asyncio.wait([running])
                for place, future in enumerate(futures):
                    if future.done():
                        continue  # its request was cancelled
                    if error := running.exception():
                        future.set_exception(error)
                    else:
                        future.set_result(running.result()[place])
