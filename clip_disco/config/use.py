"""The options of the commands that put a set to use. Each command's page under docs/ describes its keys."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from clip_disco.config.reading import Seed, Settings
from clip_disco.config.recipe import Text
from clip_disco.config.study import HeldOutData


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
    min_confidence: Annotated[float, Field(ge=0, le=1)] = 0.0


class PredictSettings(Answering):
    answer: Answer = "top-1"
    format: Literal["table", "csv", "jsonl"] = "table"
    seed: Seed | None = None
    draws: Annotated[int, Field(ge=1, le=10_000)] = 1


class GuardLimits(Settings):
    limit: PositiveInt = 5
    capacity: Annotated[int, Field(ge=1, le=10_000_000)] = 100_000


class GuardSettings(GuardLimits):
    hours: Annotated[float, Field(gt=0, le=100_000)] = 24.0
    scope: Literal["all", "key"] = "all"
    file: Text | None = None

    @property
    def seconds(self) -> float:
        return 3600 * self.hours


class ServedGuard(GuardSettings):
    enabled: bool | None = None  # by default, where the set has one


class GuardFitting(Exchange):
    data: HeldOutData = HeldOutData()
    traffic: Text | None = None
    images: Annotated[int, Field(ge=8, le=4000)] = 2000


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
    max_queue_bytes: PositiveInt = 512 * 2**20
    idle_seconds: PositiveFloat = 10.0
    keys: Text | None = None
    quota: Text | None = None
    access_log: bool = True
    guard: ServedGuard = ServedGuard()
