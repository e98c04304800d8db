"""Particles behind a router: Disco, and the undefended baselines, whose routers always choose alike."""

from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from clip_disco.config.recipe import Precision
from clip_disco.defences.base import Defence, Materials, NoiseSource
from clip_disco.defences.inputs import as_pixels
from clip_disco.defences.routing import Router, SubsetRouter
from clip_disco.fingerprints import digest
from clip_disco.models.base import NO_HOOKS, Hook, Hooks, Particles


class Disco(NoiseSource):
    """Answers each image along a fresh random route. Its strength is the gated router's spread."""

    name = "disco"
    needs_set = True
    scores_may_mislead = False
    has_bf16 = True
    strengths = (4.0, 0.5, 128.0)
    folder: Path | None = None  # where it was loaded from

    def __init__(self, particles: Particles, router: Router, precision: Precision = "fp32") -> None:
        super().__init__()
        self.particles, self.router, self.precision = particles, router, precision
        self.classes, self.preprocess = particles.classes, particles.preprocess
        self.is_random, self.is_exact, self.routing = router.is_random, router.is_listable, str(router)
        self.training = False
        if particles.training:
            particles.eval()

    @classmethod
    def build(cls, materials: Materials) -> Defence:
        return materials.disco

    def forward(self, images: Any) -> Tensor:
        """[B, C, H, W] floats in [0, 1] -> [B, classes] logits, with a fresh draw for each image."""
        return self.answers(self.checked(images), 1)[0]

    def particle_logits(self, images: Any, precision: Precision | None = None) -> Tensor:
        """[K, B, classes]."""
        return self.particles.all_logits(self.checked(images), precision or self.precision, first=self.router.particles)

    def checked(self, images: Any) -> Tensor:
        """On the model's device, if they are pixels of the right shape."""
        return as_pixels(images, self.preprocess).to(self.particles.device, torch.float32)

    def answers(self, images: Tensor, repeats: int) -> Tensor:
        return self.router.answers(self.particles, images, repeats, self.precision)

    def accuracy(self, images: Tensor, labels: Tensor, draws: int, known: Tensor | None = None) -> Tensor:
        return self.router.accuracy(self.particles, images, labels, draws, self.precision, known)

    def with_hook(self, images: Tensor, hook: Hook) -> Tensor:
        return self.particles.all_logits(images, self.precision, Hooks(every_stage=hook), self.router.particles).mean(0)

    def variant(self, seed: int | None, precision: Precision = "fp32") -> Self:
        return type(self)(self.particles, self.router if seed is None else self.router.reseeded(seed), precision)

    def with_strength(self, strength: float) -> Self:
        return type(self)(self.particles, self.router.with_spread(strength), self.precision)

    def identity(self, examples: Tensor) -> str:
        return digest(self.particles.fingerprint(), self.routing, self.router.spread)

    def first_particle(self) -> "Disco":
        return Disco(self.particles, SubsetRouter(particles=1, size=1))

    def ensemble(self) -> "Disco":
        return Disco(self.particles, SubsetRouter(self.particles.count, size=self.particles.count))


class Undefended(Defence):
    name = "single"

    @classmethod
    def build(cls, materials: Materials) -> Defence:
        return materials.undefended


class Ensemble(Disco):
    """The mean logits of all particles."""

    name = "ensemble"

    @classmethod
    def build(cls, materials: Materials) -> Defence:
        return materials.disco.ensemble()


class SubsetDisco(Disco):
    """The paper's router, on a set that may have another."""

    name = "disco-subset"

    @classmethod
    def build(cls, materials: Materials) -> Defence:
        own = materials.disco.router
        return Disco(materials.disco.particles, SubsetRouter(own.particles, own.size, own.replacement))


class PublicBackbone(Defence):
    """A set's backbone and head without its adapters: what an opponent has before he trains anything."""

    is_random = False

    def __init__(self, particles: Particles) -> None:
        super().__init__()
        self.particles = particles

    def forward(self, images: Tensor, hooks: Hooks = NO_HOOKS) -> Tensor:
        model = self.particles.public_model("fp32", hooks)
        assert model
        return model(images)

    def with_hook(self, images: Tensor, hook: Hook) -> Tensor:
        return self(images, Hooks(every_stage=hook))

    def identity(self, examples: Tensor) -> str:
        return digest(self.title(), self.particles.fingerprint())
