"""A model behind a URL that answers as `clip-disco serve` does."""

import io
import math
import os
from collections.abc import Sequence
from typing import Any

import torch
import urllib3
from PIL import Image
from torch import Tensor

from clip_disco.defences.external import RequestCounter
from clip_disco.errors import DiscoError

API_KEY = "CLIP_DISCO_MODEL_KEY"  # not the server's own variable, or its key would go to any URL that is attacked
IMAGES_PER_REQUEST = 32
TIMEOUT = urllib3.Timeout(connect=10, read=300)
RETRIES = urllib3.Retry(
    total=10, connect=3, status_forcelist=(429, 502, 503, 504), allowed_methods=None, backoff_factor=0.5
)
LONGEST_WAIT = 600  # seconds; a guard asks for a day
ADVICE = {
    401: f" Put its key in {API_KEY}.",
    413: " Lower batch_size.",
    429: " If the server is yours, attack its set with defences=guarded, or serve it with guard.enabled=false.",
}


def is_url(name: Any) -> bool:
    return isinstance(name, str) and name.lower().startswith(("http://", "https://"))


def shown_url(url: str) -> str:
    """Without a password or a query, which may hold a key."""
    return urllib3.util.parse_url(url)._replace(auth=None, query=None).url


class RemoteModel:
    """Its log-probabilities follow `classes`, with one more column for the likeliest class that they lack."""

    takes_8_bits = True
    is_random = True  # a server's labels can hide its randomness from any number of clean images

    def __init__(self, url: str, classes: Sequence[str], max_requests: int | None = None) -> None:
        parts = urllib3.util.parse_url(url)
        self._url = parts._replace(auth=None, path=(parts.path or "").rstrip("/") or "/predict").url
        self._places, self._width = {name: place for place, name in enumerate(classes)}, len(classes) + 1
        self._headers = {"Authorization": f"Bearer {key.strip()}"} if (key := os.environ.get(API_KEY)) else {}
        self._pool = urllib3.PoolManager(timeout=TIMEOUT, retries=False)
        self.counter, self.gives_scores = RequestCounter(max_requests), True

    def __call__(self, images: Tensor) -> Tensor:
        try:
            answers = [answer for part in images.split(IMAGES_PER_REQUEST) for answer in self._post(part)]
            self.gives_scores = all("scores" in answer for answer in answers)
            if not self.gives_scores:
                return torch.tensor([self._places.get(answer["label"], -1) for answer in answers])
            return torch.tensor([self._scores(answer["scores"]) for answer in answers], dtype=torch.float64)
        except DiscoError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise DiscoError(f"{shown_url(self._url)} does not answer as `clip-disco serve` does: {error!r}") from None

    def _scores(self, shown: list[dict[str, Any]]) -> list[float]:
        row = [-math.inf] * self._width
        for score in shown:
            if score["probability"] > 0:
                place = self._places.get(score["label"], -1)
                row[place] = max(row[place], math.log(score["probability"]))
        return row

    def _post(self, images: Tensor) -> list[dict[str, Any]]:
        fields, retry = [("file", ("query.png", _png(image), "image/png")) for image in images], RETRIES
        try:
            while True:
                try:
                    response = self._pool.request("POST", self._url, fields=fields, headers=self._headers)
                except urllib3.exceptions.HTTPError as error:
                    retry = retry.increment("POST", error=error)
                    retry.sleep()
                else:
                    is_for_long = (retry.get_retry_after(response) or 0) > LONGEST_WAIT
                    if is_for_long or not retry.is_retry("POST", response.status):
                        break
                    retry = retry.increment("POST", response=response)
                    retry.sleep(response)
                self.counter.charge(len(images))  # the first try was charged by the caller
        except urllib3.exceptions.MaxRetryError as error:
            raise DiscoError(f"{shown_url(self._url)} gave no answer in several tries: {error.reason}") from None
        if response.status != 200:
            advice = ADVICE.get(response.status, "")
            raise DiscoError(f"{shown_url(self._url)} answered {response.status}: {response.data[:200]!r}.{advice}")
        answers = response.json()["predictions"]
        if failed := next((answer for answer in answers if "error" in answer or answer.get("unsure")), None):
            advice = ADVICE.get(failed.get("status"), "")
            raise DiscoError(f"{shown_url(self._url)} gave no label: {failed!r:.200}.{advice}")
        return answers


def _png(image: Tensor) -> bytes:
    pixels, file = (255 * image).round().byte().permute(1, 2, 0).squeeze(2).cpu().numpy(), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()
