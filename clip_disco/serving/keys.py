"""Who is asking, and how many images they may still send."""

import hashlib
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import limits
from fastapi import HTTPException
from pydantic import Field

from clip_disco.config.reading import Settings, read_values, validate
from clip_disco.config.use import Serving
from clip_disco.errors import DiscoError

API_KEY = "CLIP_DISCO_API_KEY"  # not a setting, which any user of the machine could read from the process list


class _Entry(Settings):
    key: Annotated[str, Field(pattern=r"^[!-~]+$")]
    quota: str | None = None
    guarded: bool = True
    metrics: bool = False


@dataclass(frozen=True)
class Caller:
    name: str
    quotas: list[limits.RateLimitItem]
    is_guarded: bool = True
    reads_metrics: bool = True


class Keys:
    """Without any, everybody is let in, and is known by their address."""

    def __init__(self, settings: Serving, api_key: str | None = None) -> None:
        self._usual = _quotas(settings.quota, "quota")
        self._callers = {_hashed(api_key.encode()): Caller(API_KEY, self._usual)} if api_key else {}
        for name, entry in _read_entries(Path(settings.keys).expanduser()).items() if settings.keys else ():
            if (hashed := _hashed(entry.key.encode())) in self._callers:
                raise DiscoError(f"keys: {name} and {self._callers[hashed].name} have the same key")
            quotas = _quotas(entry.quota, f"keys: {name}.quota") if entry.quota else self._usual
            self._callers[hashed] = Caller(name, quotas, entry.guarded, entry.metrics)

    def __bool__(self) -> bool:
        return bool(self._callers)

    def caller(self, key: str | None, address: str) -> Caller:
        if not self:
            return Caller(address, self._usual)
        # By its hash, so that the time of the lookup says nothing about a key.
        if not (found := self._callers.get(_hashed((key or "").encode("latin-1")))):
            raise HTTPException(401, "Send the API key as `Authorization: Bearer KEY`", {"WWW-Authenticate": "Bearer"})
        return found


class Quotas:
    def __init__(self, storage: limits.storage.Storage) -> None:
        self._windows = limits.strategies.FixedWindowRateLimiter(storage)

    def charge(self, caller: Caller, images: int) -> None:
        # Tested first, or a request that one quota refuses would use up the others.
        for allows in (self._windows.test, self._windows.hit):
            for quota in caller.quotas:
                if images > quota.amount:
                    raise HTTPException(413, f"The request holds more images than the whole quota of {quota}")
                if not allows(quota, caller.name, cost=images):
                    wait = max(1, math.ceil(self._windows.get_window_stats(quota, caller.name)[0] - time.time()))
                    raise HTTPException(429, f"The quota of {quota} is used up", {"Retry-After": str(wait)})


def secret_from_environment(name: str) -> str | None:
    if (value := os.environ.get(name)) is not None and not value.strip():
        raise DiscoError(f"{name} is set but empty. Give it a value, or unset it to serve without one.")
    return value and value.strip()


def _read_entries(path: Path) -> dict[str, _Entry]:
    """The messages of the YAML reader and of the checks would quote the keys."""
    if not path.is_file():
        raise DiscoError(f"keys: {path}: no such file")
    try:
        values = read_values(path)
    except DiscoError:
        values = {}
    if not values:
        raise DiscoError(f"keys: {path} should be YAML with a line such as `name: {{key: SECRET}}` for each caller")
    entries = {}
    for name, entry in values.items():
        try:
            entries[str(name)] = validate(_Entry, entry)
        except DiscoError:
            raise DiscoError(
                f"keys: {name} needs a `key` of ASCII characters without spaces. Beside it there may be only a "
                f"`quota`, and `guarded` and `metrics`, which are true or false."
            ) from None
    return entries


def _quotas(text: str | None, place: str) -> list[limits.RateLimitItem]:
    try:
        return limits.parse_many(text) if text else []
    except ValueError:
        raise DiscoError(f"{place}: should be like 1000/day, or 10/second;1000/day, got {text!r:.80}") from None


def _hashed(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
