"""`clip_disco.Guard`: a layer above a model, which answers only a few queries about each image."""

import hashlib
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clip_disco.config.reading import validate
from clip_disco.config.use import GuardSettings
from clip_disco.errors import DiscoError
from clip_disco.fingerprints import digest
from clip_disco.guard.journal import FileJournal, Journal, RedisJournal
from clip_disco.guard.likeness import Likeness
from clip_disco.guard.memory import Memory
from clip_disco.guard.replays import Replays, pixel_hash
from clip_disco.guard.stored import read_fitted


class Answers(NamedTuple):
    logits: list[Tensor | None]  # for each image, on the CPU; None where it is refused
    replayed: list[bool]  # whether the very same pixels had been answered before

    @property
    def refused(self) -> list[bool]:
        return [logits is None for logits in self.logits]


class Guard:
    """Around what `clip_disco.load` returns. `settings` are the `guard.*` keys of docs/guard.md.

    The memory lasts as long as the object, unless it has a `file` or a `redis` client to keep it in.
    """

    def __init__(self, model: Any, *, redis: Any = None, likeness: Likeness | None = None, **settings: Any) -> None:
        self.model, self.settings = model, validate(GuardSettings, _plain(settings))
        self.likeness = likeness or _stored_likeness(model)
        if redis is not None and self.settings.file:
            raise DiscoError("The guard keeps its memory in guard.file or in Redis, not in both")
        file = self.settings.file and Path(self.settings.file).expanduser()
        journal = RedisJournal(redis) if redis is not None else FileJournal(file) if file else Journal()
        name = memory_name(self.likeness)
        self.memory, self._replays = (
            Memory(self.likeness, self.settings, journal, name),
            Replays(self.settings, journal, name),
        )
        self._lock = threading.Lock()

    @torch.no_grad()
    def __call__(self, images: Any, keys: str | Sequence[str] = "") -> Answers:
        """`keys` names the caller, or each image's. It matters only with `scope="key"`."""
        images = self.model.checked(images)
        keys = [keys] * len(images) if isinstance(keys, str) else keys
        if len(keys) != len(images):
            raise DiscoError(f"Expected one key, or one for each of the {len(images)} images, got {len(keys)}")
        return self.in_scopes(images, [_scope(key) if self.settings.scope == "key" else 0 for key in keys])

    def in_scopes(self, images: Tensor, scopes: Sequence[int]) -> Answers:
        hashes = [pixel_hash(image, scope) for image, scope in zip(images.cpu(), scopes, strict=True)]
        with self._lock:
            self._replays.add({})
            known = {key: logits for key in hashes if (logits := self._replays.get(key)) is not None}
            new: dict[bytes, int] = {}  # the first row of each
            for row, key in enumerate(hashes):
                if key not in known:
                    new.setdefault(key, row)
            fresh = self._fresh(images[list(new.values())], [scopes[row] for row in new.values()]) if new else []
            answered = {key: logits for key, logits in zip(new, fresh, strict=True) if logits is not None}
            self._replays.add(answered)
        found = [known.get(key, answered.get(key)) for key in hashes]
        return Answers(found, [found[row] is not None and new.get(key) != row for row, key in enumerate(hashes)])

    def _fresh(self, images: Tensor, scopes: list[int]) -> list[Tensor | None]:
        refused: list[bool] = []

        def goes_on(values: Tensor) -> bool:
            refused.extend(self.memory.refuses(self.likeness.describe(values), scopes))
            return not all(refused)

        logits = self.likeness.features.answers(self.model, images, goes_on)
        if len(refused) != len(images):
            raise DiscoError("The guard was fitted on another network")
        rows = [None] * len(images) if logits is None else list(logits.float().cpu())
        return [None if is_refused else row for row, is_refused in zip(rows, refused, strict=True)]


def memory_name(likeness: Likeness) -> str:
    """Descriptors of another fit cannot be compared with this one's, so each fit has a memory of its own."""
    return digest(likeness.mean, likeness.whitening)


def _stored_likeness(model: Any) -> Likeness:
    folder = getattr(model, "folder", None)
    if not folder or not (fitted := read_fitted(folder)):
        raise DiscoError(
            f"This model has no guard. Save it, run `clip-disco guard {folder or 'SET_DIR'}`, and load it."
        )
    return fitted.likeness


def _scope(key: str) -> int:
    return int.from_bytes(hashlib.sha256(key.encode(errors="backslashreplace")).digest()[:8], "little", signed=True)


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: str(value) if isinstance(value, Path) else value for key, value in settings.items()}
