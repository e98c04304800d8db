"""What every routing policy offers."""

import copy
import math
import random
from abc import ABC, abstractmethod
from typing import Self

from torch import Tensor

from clip_disco.config.recipe import Precision
from clip_disco.models.base import Particles


class Router(ABC):
    """Chooses `size` of the first `particles` particles."""

    is_listable = False  # whether `accuracy` is exact
    spread: float | None = None  # of its gates, if it has any

    def __init__(self, particles: int, size: int, replacement: bool, seed: int | None) -> None:
        self.particles, self.size, self.replacement = particles, size, replacement
        self.subsets = math.comb(particles + (size - 1) * replacement, size)
        # Without a seed every draw comes from the operating system, so earlier routes cannot predict it.
        self._seeded = None if seed is None else random.Random(seed)

    def __str__(self) -> str:
        return f"{self.size} of {self.particles}" + (" with replacement" if self.replacement else "")

    @property
    def _stream(self) -> random.Random:
        return self._seeded or random.SystemRandom()

    def reseeded(self, seed: int) -> Self:
        router = copy.copy(self)
        router._seeded = random.Random(seed)
        return router

    def with_spread(self, spread: float) -> Self:
        router = copy.copy(self)
        router.spread = spread
        return router

    @property
    def is_random(self) -> bool:
        """Whether an image can get different answers."""
        return self.subsets > 1

    @abstractmethod
    def answers(
        self, particles: Particles, images: Tensor, repeats: int, precision: Precision, known: Tensor | None = None
    ) -> Tensor:
        """[repeats, B, classes] logits of fresh draws. The images' `known` [K, B, classes] logits may save passes."""

    @abstractmethod
    def accuracy(
        self,
        particles: Particles,
        images: Tensor,
        labels: Tensor,
        draws: int,
        precision: Precision,
        known: Tensor | None = None,
    ) -> Tensor:
        """[B] chance, on the CPU, that a fresh answer is right (the paper's equation 12)."""
