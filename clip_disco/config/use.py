"""The options of the commands that put a set to use. docs/predict.md, serving.md and export.md describe each key."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from clip_disco.config.reading import Seed, Settings
from clip_disco.config.recipe import Text


def _known_answer(answer: str) -> str:
    if top := re.fullmatch(r"top-?([1-9]\d{0,8})", answer):
        return f"top-{top[1]}"
    if answer not in ("scores", "label"):
        raise ValueError("should be scores, label, or top-K such as top-5")
    return answer


Answer = Annotated[str, AfterValidator(_known_answer)]


class Exchange(Settings):
    pretrained: Text | None = None


class Assembly(Exchange):
    like: Text | None = None


class Answering(Exchange):
    answer: Answer
    router: dict[str, Any] = Field(default={})
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    batch_size: PositiveInt = 32


class PredictSettings(Answering):
    answer: Answer = "top-1"
    format: Literal["table", "csv", "jsonl"] = "table"
    seed: Seed | None = None


class Serving(Answering):
    """It has no seed: whoever guessed one would know every route."""

    answer: Answer = "label"
    host: Text = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    max_bytes: PositiveInt = 32 * 2**20
    max_pixels: PositiveInt = 64_000_000
    max_batch: PositiveInt = 64
    max_queue: PositiveInt = 256
    upload_seconds: PositiveFloat = 60.0
