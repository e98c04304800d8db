"""One pass for each answer, with noise in more directions than an opponent can estimate.

A subset router's answers differ in only K - 1 directions, which a few repeated queries reveal. Here every layer
draws its own adapters. With a spread, every token also weights each of their rank components afresh.
"""

from functools import partial

import torch
from torch import Tensor

from clip_disco.config.recipe import Precision
from clip_disco.defences.routing.base import Router, Uniform
from clip_disco.models.base import Particles
from clip_disco.models.gates import Gates
from clip_disco.models.kernels.cuda_graphs import padded

LAYERS_AT_ONCE, VALUES_AT_ONCE = 8, 2**15  # for each image
USUAL_LAYERS = 24  # without a spread, so many are drawn at once


class GatedRouter(Router):
    def __init__(
        self, particles: int, size: int, spread: float, replacement: bool = False, seed: int | None = None
    ) -> None:
        super().__init__(particles, size, replacement, seed)
        self.spread = spread

    def __str__(self) -> str:
        return f"gated {super().__str__()}" + (f", spread {self.spread:.3g}" if self.spread else "")

    @property
    def is_random(self) -> bool:
        return super().is_random or self.spread > 0

    def gates(self, routes: int, images: int, uniform: Uniform) -> Gates:
        drawn: list[Tensor] = []

        def whole_adapters(tokens: int, rank: int, dtype: torch.dtype) -> Tensor:
            if not drawn:
                shares = self._drawn(uniform, USUAL_LAYERS)[..., None, :] / self.size
                drawn[:] = shares.to(dtype).repeat_interleave(rank, -1).unbind(2)
            return drawn.pop()

        def with_spread(tokens: int, rank: int, dtype: torch.dtype) -> Tensor:
            if not drawn or drawn[-1].shape[2] < tokens:
                # A few layers at once: for one image, each small operation costs more to call than to do.
                layers = min(max(1, VALUES_AT_ONCE // (tokens * self.particles * rank)), LAYERS_AT_ONCE)
                # Around 1, so that the mean gate is that of the plain blend of all adapters.
                scales = uniform(layers, tokens, self.particles, rank).mul_(2 * self.spread).add_(1 - self.spread)
                shares = self._drawn(uniform, layers)[..., None, :, None] / self.size
                drawn[:] = (scales * shares).flatten(-2).to(dtype).unbind(2)
            return drawn.pop()[:, :, :tokens]

        return Gates(routes, images, with_spread if self.spread else whole_adapters)

    def answers(
        self, particles: Particles, images: Tensor, repeats: int, precision: Precision, known: Tensor | None = None
    ) -> Tensor:
        most = particles.images_per_pass(1)
        groups = (min(most, repeats - done) for done in range(0, repeats, most))
        return torch.cat([particles.in_passes(partial(self._pass, particles, n), images, n, precision) for n in groups])

    def _pass(self, particles: Particles, routes: int, images: Tensor) -> Tensor:
        seed, graphs = self._stream.getrandbits(63), particles.graphs(images)
        generator = graphs.generator if graphs else torch.Generator(images.device).manual_seed(seed)

        def logits(images: Tensor) -> Tensor:
            def uniform(*shape: int) -> Tensor:
                return torch.rand(routes, len(images), *shape, generator=generator, device=images.device)

            # torch's CPU generator keeps only 32 bits of its seed, which suits experiments alone.
            draws = uniform if graphs or self._seeded else self.uniform(routes, len(images), images.device)
            return particles.gated_logits(images, self.gates(routes, len(images), draws))

        if not graphs:
            return logits(images)
        return graphs((str(self), self.spread, routes), logits, padded(images), seed=seed)[:, : len(images)]
