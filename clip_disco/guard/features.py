"""What the guard sees of an image: features from the middle of the pass that answers it, or else a thumbnail."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from clip_disco.defences.base import Defence
from clip_disco.defences.disco import Disco
from clip_disco.errors import DiscoError
from clip_disco.models.base import Hook
from clip_disco.models.cnn import CnnParticles

# Of the way through the network. Earlier features change with a crop, and later ones know little but the class.
DEPTH = 0.6
LEAST_VALUES, MOST_VALUES = 512, 2048

Pass = Callable[[Tensor, Hook], Tensor]  # images and a hook on the input of every stage -> logits


class _Ended(Exception):
    pass


@dataclass(frozen=True)
class Features:
    stages: int  # of the model's pass; 0 stands for thumbnails

    @classmethod
    def of(cls, model: Defence, examples: Tensor) -> Features:
        seen: list[Tensor] = []

        def count(features: Tensor) -> Tensor:
            seen.append(features)
            return features

        # Each CNN has features of its own, so those of two answers could not be compared.
        if not (isinstance(model, Disco) and isinstance(model.particles, CnnParticles)):
            with suppress(DiscoError):
                model.observed(examples[:1], count)
        # Tokens or maps, with the images in front. In any other layout they cannot be told apart.
        middle = seen[int(DEPTH * len(seen))] if seen else None
        return cls(len(seen) if middle is not None and middle.ndim in (3, 4) and _images_in(middle, model) == 1 else 0)

    def answers(self, model: Defence, images: Tensor, goes_on: Callable[[Tensor], bool]) -> Tensor | None:
        """Logits, unless `goes_on` ends the pass when it sees the images' [B, values] features."""
        if not self.stages:
            return model.answers(images, 1)[0] if goes_on(_pooled(images)) else None
        return self._watched(model, model.observed, images, goes_on)

    def read(self, model: Defence, images: Tensor, run: Pass | None = None) -> Tensor:
        """[B, values], without the rest of the pass. `run` takes the place of the model's own."""
        found: list[Tensor] = []
        if not self.stages:
            return _pooled(images)
        self._watched(model, run or model.observed, images, lambda features: bool(found.append(features)))  # type: ignore[func-returns-value]
        if not found:
            raise DiscoError("The guard compares features that this network does not have")
        return found[0]

    def _watched(self, model: Defence, run: Pass, images: Tensor, goes_on: Callable[[Tensor], bool]) -> Tensor | None:
        parts: list[Tensor] = []
        calls = 0

        def hook(features: Tensor) -> Tensor:
            nonlocal calls
            if calls % self.stages == int(DEPTH * self.stages):  # a large batch takes several passes
                parts.append(_pooled(features.mean(0) if isinstance(model, Disco) else features))
                if sum(map(len, parts)) == len(images) and not goes_on(torch.cat(parts)):
                    raise _Ended
            calls += 1
            return features

        try:
            return run(images, hook)
        except _Ended:
            return None


def _images_in(features: Tensor, model: Defence) -> int:
    return features.shape[isinstance(model, Disco)]  # a set's features have its routes in front


def _pooled(features: Tensor) -> Tensor:
    """A mean over positions, which a shift or a mirror hardly changes. Few channels keep a coarse grid."""
    if features.ndim == 3:
        return features.float().mean(1)[:, :MOST_VALUES]
    side = min(math.ceil(math.sqrt(LEAST_VALUES / features.shape[1])), *features.shape[2:])
    return F.adaptive_avg_pool2d(features.float(), side).flatten(1)[:, :MOST_VALUES]
