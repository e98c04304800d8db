"""What stands behind the HTTP routes: the model, its guard and the quotas, alone or shared through Redis."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import limits
import platformdirs
import redis
import torch
from redis.backoff import NoBackoff
from redis.retry import Retry
from torch import Tensor

from clip_disco.config.use import Serving
from clip_disco.data.images import to_unit_range
from clip_disco.errors import DiscoError
from clip_disco.guard.guard import Guard, memory_name
from clip_disco.guard.journal import Unavailable
from clip_disco.guard.stored import read_fitted
from clip_disco.serving.keys import Caller, Quotas
from clip_disco.serving.predictor import Prediction, Predictor

log = logging.getLogger(__name__)

REDIS_URL = "CLIP_DISCO_REDIS_URL"  # not a setting, as it may hold a password
REDIS_SECONDS = 2


class Failure(TypedDict):
    error: str
    status: int


class Reply(NamedTuple):
    outcome: str  # for the metrics and the log
    content: Prediction | Failure


# The same for every refusal, as is its Retry-After: anything more would tell of the image, or of other people's.
REFUSED = Reply("refused", Failure(error="Too many images like this one have been sent", status=429))


class Service:
    def __init__(self, predictor: Predictor, settings: Serving, redis_url: str | None = None) -> None:
        self.predictor, self.redis = predictor, _connected(redis_url) if redis_url else None
        storage = (
            limits.storage.MemoryStorage()
            if not self.redis
            else limits.storage.RedisStorage(
                "redis://", connection_pool=self.redis.connection_pool, key_prefix="clip_disco:quota"
            )
        )
        self.quotas, self.guard = Quotas(storage), self._open_guard(settings)
        self.retry_after = {"Retry-After": str(math.ceil(settings.guard.seconds))}

    def __call__(self, questions: Sequence[tuple[Tensor, Caller]]) -> list[Reply]:
        """For uint8 images, each with its sender."""
        guarded = {row: pair for row, pair in enumerate(questions) if self.guard and pair[1].is_guarded}
        replies = dict(
            zip(guarded, self._guarded(*zip(*guarded.values(), strict=True)) if guarded else (), strict=True)
        )
        if others := {row: pixels for row, (pixels, _) in enumerate(questions) if row not in guarded}:
            predictions = self.predictor(list(others.values()))
            replies |= {row: Reply("answered", found) for row, found in zip(others, predictions, strict=True)}
        return [replies[row] for row in range(len(questions))]

    def _guarded(self, pixels: Sequence[Tensor], callers: Sequence[Caller]) -> list[Reply]:
        assert self.guard
        answers = self.guard(to_unit_range(torch.stack(list(pixels))), [caller.name for caller in callers])
        return [
            REFUSED
            if logits is None
            else Reply("replayed" if is_again else "answered", *self.predictor.shown(logits[None]))
            for logits, is_again in zip(*answers, strict=True)
        ]

    def _open_guard(self, settings: Serving) -> Guard | None:
        model, wanted = self.predictor.model, settings.guard
        if wanted.enabled is False:
            return None
        if not (fitted := read_fitted(model.folder)):
            problem = f"{model.folder} has no guard. `clip-disco guard {model.folder}` fits one."
            if wanted.model_fields_set:
                raise DiscoError(problem)
            log.warning("%s Until then, nothing limits the queries about an image.", problem)
            return None
        keys = wanted.model_dump(exclude={"enabled"})
        if not (self.redis or wanted.file):
            keys["file"] = platformdirs.user_state_path("clip_disco") / f"guard_{memory_name(fitted.likeness)}.sqlite"
        try:
            guard = Guard(model, redis=self.redis, likeness=fitted.likeness, **keys)
        except Unavailable as error:
            raise DiscoError(f"{keys['file'] or REDIS_URL}: {error}. guard.file names another place.") from None
        log.info("The guard remembers %d queries, in %s", len(guard.memory), keys["file"] or "Redis")
        return guard


def _connected(url: str) -> redis.Redis:
    try:
        # One retry, which replaces a connection that a restart of Redis has broken.
        client = redis.Redis.from_url(
            url,
            socket_timeout=REDIS_SECONDS,
            socket_connect_timeout=REDIS_SECONDS,
            retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
        )
        client.ping()
    except (ValueError, redis.RedisError) as error:
        raise DiscoError(f"{REDIS_URL}: {error}") from None
    return client
