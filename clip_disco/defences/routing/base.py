"""What every routing policy offers."""

import copy
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from clip_disco.config.recipe import Precision
from clip_disco.defences.draws import Draws, refuse_recording
from clip_disco.models.base import Particles
from clip_disco.models.gates import Gates

Uniform = Callable[..., Tensor]  # a shape -> [N, B, *shape] draws from [0, 1)


class Router(ABC):
    """Chooses `size` of the first `particles` particles."""

    is_listable = False  # whether its accuracy can be worked out exactly
    spread = 0.0  # of its gates, if it has any

    def __init__(self, particles: int, size: int, replacement: bool, seed: int | None) -> None:
        self.particles, self.size, self.replacement = particles, size, replacement
        self.subsets = math.comb(particles + (size - 1) * replacement, size)
        # Without a seed every draw comes from the operating system, so earlier routes cannot predict it.
        self._seeded = None if seed is None else random.Random(seed)

    def __str__(self) -> str:
        return f"{self.size} of {self.particles}" + (" with replacement" if self.replacement else "")

    @property
    def _stream(self) -> random.Random:
        refuse_recording()
        return self._seeded or random.SystemRandom()

    def reseeded(self, seed: int) -> Self:
        router = copy.copy(self)
        router._seeded = random.Random(seed)
        return router

    @property
    def is_random(self) -> bool:
        """Whether an image can get different answers."""
        return self.subsets > 1

    @abstractmethod
    def gates(self, routes: int, images: int, uniform: Uniform) -> Gates:
        """Of adapters, with the caller's draws. An answer is the mean of the logits of one route's gates."""

    def uniform(self, routes: int, images: int, device: torch.device) -> Uniform:
        """Fresh draws for `gates`."""
        draws = Draws(self._seeded.getrandbits(128) if self._seeded else None)
        return lambda *shape: draws.uniform((routes, images, *shape), device)

    def _drawn(self, uniform: Uniform, *shape: int) -> Tensor:
        """[N, B, *shape, K]: how often each particle is among the chosen."""
        if self.replacement:
            return F.one_hot((uniform(*shape, self.size) * self.particles).long(), self.particles).sum(-2)
        return uniform(*shape, self.particles).argsort(-1) < self.size

    @abstractmethod
    def answers(
        self, particles: Particles, images: Tensor, repeats: int, precision: Precision, known: Tensor | None = None
    ) -> Tensor:
        """[repeats, B, classes] logits of fresh draws. The images' `known` [K, B, classes] logits may save passes."""
