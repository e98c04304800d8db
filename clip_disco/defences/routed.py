"""Particles behind a router: Disco, and the undefended baselines, whose routers always choose alike."""

from torch import Tensor

from clip_disco.config.recipe import Precision
from clip_disco.defences.base import Classifier
from clip_disco.particles.base import Particles, Tap, Taps
from clip_disco.routing import Router, SubsetRouter


class Routed(Classifier):
    has_bf16 = True

    def __init__(self, particles: Particles, routes: Router, precision: Precision = "fp32") -> None:
        self.particles, self.routes, self.precision = particles, routes, precision
        self.is_random, self.is_exact, self.router = routes.is_random, routes.is_listable, str(routes)

    def answers(self, images: Tensor, repeats: int) -> Tensor:
        return self.routes.answers(self.particles, images, repeats, self.precision)

    def variant(self, seed: int | None, precision: Precision = "fp32") -> "Routed":
        return Routed(self.particles, self.routes if seed is None else self.routes.reseeded(seed), precision)

    def settings(self) -> tuple:
        return self.router, getattr(self.routes, "spread", None)

    def accuracy(self, images: Tensor, labels: Tensor, draws: int, known: Tensor | None = None) -> Tensor:
        return self.routes.accuracy(self.particles, images, labels, draws, self.precision, known)

    def disturbed(self, images: Tensor, tap: Tap) -> Tensor:
        return self.particles.all_logits(images, self.precision, Taps(every_stage=tap), self.routes.particles).mean(0)


def single(particles: Particles) -> Routed:
    """Particle 0 alone."""
    return Routed(particles, SubsetRouter(particles=1, size=1))


def ensemble(particles: Particles) -> Routed:
    """The mean logits of all particles."""
    return Routed(particles, SubsetRouter(particles.count, size=particles.count))
