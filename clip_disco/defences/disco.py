"""Particles behind a router: Disco, and the undefended baselines, whose routers always choose alike."""

from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from clip_disco.answers import repeated
from clip_disco.config.recipe import Precision, RouterSettings
from clip_disco.defences.base import Defence, Materials, NoiseSource
from clip_disco.defences.draws import refuse_recording
from clip_disco.defences.inputs import as_pixels
from clip_disco.defences.routing import Router, SubsetRouter, router_for
from clip_disco.defences.views import NO_VIEWS, Viewed, Views
from clip_disco.fingerprints import digest
from clip_disco.models.base import NO_HOOKS, Hook, Hooks, Particles

FULL_VIEWS_FROM = 0.25  # the strength of a hardened set


class Disco(NoiseSource):
    """Answers each image through a fresh view and along a fresh route.

    Its strength, from 0 to 1, scales the hardening and the views, which is all that costs accuracy.
    """

    name = "disco"
    needs_set = True
    scores_may_mislead = False
    has_bf16 = True
    strengths = (1.0, 1 / 32, 1.0)

    def __init__(
        self,
        particles: Particles,
        router: Router,
        precision: Precision = "fp32",
        views: Views = NO_VIEWS,
        strength: float | None = None,
    ) -> None:
        super().__init__()
        if particles.training:
            particles.eval()
        self.strength = particles.strength if strength is None else strength
        self.particles, self.router, self.precision = particles.scaled(self.strength), router, precision
        # Views cost far less accuracy than hardening, so they are the last to go.
        share = min(1.0, self.strength / FULL_VIEWS_FROM) if particles.has_shared else self.strength
        self._full_views, self.views = views, views.scaled(share)
        self.classes, self.preprocess = particles.classes, particles.preprocess
        is_routed = router.is_random and self.particles.strength > 0
        self.is_random, self.is_exact = is_routed or bool(self.views), router.is_listable and not self.views
        parts = [str(router), "views" if self.views else "", f"strength {self.strength:.2g}" * (self.strength < 1)]
        self.routing, self.training = ", ".join(filter(None, parts)), False

    @classmethod
    def of(cls, particles: Particles, settings: RouterSettings) -> Disco:
        """As a recipe's settled `router` describes it."""
        strength = 1.0 if settings.strength is None else settings.strength
        return cls(particles, router_for(settings, particles.count), "fp32", Views.of(settings.views), strength)

    @classmethod
    def build(cls, materials: Materials) -> Defence:
        return materials.disco

    @property
    def folder(self) -> Path | None:
        return self.particles.folder

    def forward(self, images: Any) -> Tensor:
        """[B, C, H, W] floats in [0, 1] -> [B, classes] logits, with a fresh draw for each image."""
        if self.is_random:
            refuse_recording()
        return self.answers(self.checked(images), 1)[0]

    def particle_logits(self, images: Any, precision: Precision | None = None) -> Tensor:
        """[K, B, classes]."""
        return self.particles.all_logits(self.checked(images), precision or self.precision, first=self.router.particles)

    def checked(self, images: Any) -> Tensor:
        """On the model's device, if they are pixels of the right shape."""
        return as_pixels(images, self.preprocess).to(self.particles.device, torch.float32)

    def answers(self, images: Tensor, repeats: int, known: Tensor | None = None) -> Tensor:
        """The images' `known` [K, B, classes] logits may save passes."""
        if not self.views:
            return self.router.answers(self.particles, images, repeats, self.precision, known)
        return repeated(
            lambda copies: self.router.answers(self.particles, self.views(copies), 1, self.precision)[0],
            images,
            repeats,
        )

    def accuracy(self, images: Tensor, labels: Tensor, draws: int, known: Tensor | None = None) -> Tensor:
        if not (self.needs_no_passes and isinstance(self.router, SubsetRouter)):
            return super().accuracy(images, labels, draws)
        if known is None:
            known = self.particles.all_logits(images, self.precision, first=self.router.particles)
        return self.router.expected_accuracy(known, labels, draws)

    @property
    def needs_no_passes(self) -> bool:
        """Whether all its answers to an image follow from the particles' logits."""
        return isinstance(self.router, SubsetRouter) and not self.views

    def with_hook(self, images: Tensor, hook: Hook) -> Tensor:
        return self.particles.all_logits(images, self.precision, Hooks(every_stage=hook), self.router.particles).mean(0)

    def observed(self, images: Tensor, hook: Hook) -> Tensor:
        """For adapters. The hook sees [N, B, tokens, width], for one part of the batch after another."""

        def logits(part: Tensor) -> Tensor:
            gates = self.router.gates(1, len(part), self.router.uniform(1, len(part), part.device))
            return self.particles.gated_logits(part, gates, Hooks(every_stage=hook))

        return self.particles.in_passes(logits, self.views(images), 1, self.precision).mean(0)

    def variant(self, seed: int | None, precision: Precision = "fp32") -> Self:
        router, views = self.router, self._full_views
        if seed is not None:
            router, views = router.reseeded(seed), views.reseeded(seed)
        return type(self)(self.particles, router, precision, views, self.strength)

    def with_strength(self, strength: float) -> Self:
        return type(self)(self.particles, self.router, self.precision, self._full_views, strength)

    def around(self, network: Defence, examples: Tensor) -> Defence:
        has_views = isinstance(network, Disco) and network.views
        return Viewed(network, self.views) if self.views and not has_views else network

    def identity(self, examples: Tensor) -> str:
        return digest(self.particles.fingerprint(), self.routing, self.router.spread, self.views)

    def first_particle(self) -> Disco:
        """One plain model: particle 0, or a hardened set's shared adapter."""
        return Disco(self.particles.scaled(0.0), SubsetRouter(particles=1, size=1))

    def ensemble(self) -> Disco:
        return Disco(self.particles, SubsetRouter(self.particles.count, size=self.particles.count))

    def undefended(self) -> Disco:
        """The unhardened ensemble, against which the cost in accuracy is measured."""
        return self.first_particle() if self.particles.has_shared else self.ensemble()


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
    """The paper's router, without views, on a set that may have another."""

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
