"""One pass for each answer, with noise in more directions than an opponent can estimate.

A subset router's answers differ in only K - 1 directions, which a few repeated queries reveal. Here every layer
draws its own adapters, and every token weights each of their rank components afresh.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from clip_disco.answers import share_correct
from clip_disco.config.recipe import Precision
from clip_disco.particles.base import Particles
from clip_disco.particles.gates import Gates
from clip_disco.routing.base import Router

Uniform = Callable[..., Tensor]  # a shape -> [N, B, *shape] draws from [0, 1)


class GatedRouter(Router):
    def __init__(
        self, particles: int, size: int, spread: float, replacement: bool = False, seed: int | None = None
    ) -> None:
        super().__init__(particles, size, replacement, seed)
        self.spread = spread

    def __str__(self) -> str:
        return f"gated {super().__str__()}, spread {self.spread:.3g}"

    @property
    def is_random(self) -> bool:
        return super().is_random or self.spread > 0

    def gates(self, routes: int, images: int, uniform: Uniform) -> Gates:
        def weights(tokens: int, rank: int) -> Tensor:
            # Around 1, so that the mean gate is that of the plain blend of all adapters.
            scales = 1 + self.spread * (2 * uniform(tokens, self.particles, rank) - 1)
            return (self._times_drawn(uniform)[:, :, None, :, None] * scales / self.size).flatten(-2)

        return Gates(routes, images, weights)

    def _times_drawn(self, uniform: Uniform) -> Tensor:
        """[N, B, K], for one layer."""
        if self.replacement:
            return F.one_hot((uniform(self.size) * self.particles).long(), self.particles).sum(2)
        return uniform(self.particles).argsort(-1) < self.size

    def answers(
        self, particles: Particles, images: Tensor, repeats: int, precision: Precision, known: Tensor | None = None
    ) -> Tensor:
        generator = torch.Generator(images.device).manual_seed(self._stream.getrandbits(63))

        def logits(part: Tensor, routes: int) -> Tensor:
            def uniform(*shape: int) -> Tensor:
                return torch.rand(routes, len(part), *shape, generator=generator, device=part.device)

            return particles.gated_logits(part, self.gates(routes, len(part), uniform))

        most = particles.images_per_pass(1)
        groups = (min(most, repeats - done) for done in range(0, repeats, most))
        return torch.cat([particles.in_passes(partial(logits, routes=n), images, n, precision) for n in groups])

    def accuracy(
        self,
        particles: Particles,
        images: Tensor,
        labels: Tensor,
        draws: int,
        precision: Precision,
        known: Tensor | None = None,
    ) -> Tensor:
        return share_correct(lambda repeats: self.answers(particles, images, repeats, precision), labels, draws)
