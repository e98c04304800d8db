"""The whole loss of a step: the objective, and the gated router's own answers to clean and transferred images."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clip_disco.attacks.norms import Ball
from clip_disco.attacks.transfer import pgd
from clip_disco.config.recipe import Precision, Recipe
from clip_disco.defences.routing import GatedRouter
from clip_disco.models.base import Particles
from clip_disco.training.objectives import Objective


@dataclass(frozen=True)
class PartRng:
    """Random draws for one part of a batch. They are made for the whole batch, so its division changes nothing."""

    new_generator: Callable[[], torch.Generator]
    batch_size: int
    places: np.ndarray

    @cached_property
    def generator(self) -> torch.Generator:
        return self.new_generator()

    def uniform(self, *shape: int) -> Tensor:
        """[1, images of the part, *shape]."""
        whole = torch.rand(self.batch_size, *shape, generator=self.generator, device=self.generator.device)
        return whole[None, self.places]


class StepLoss(nn.Module):
    """Particles and their loss as one module, so that distributed training sees a single forward pass."""

    def __init__(self, particles: Particles, recipe: Recipe, precision: Precision) -> None:
        super().__init__()
        self.particles, self.settings, self.precision = particles, recipe.train, precision
        self.objective = Objective(particles, recipe.train, precision)
        router, spread = recipe.router, recipe.train.routed.spread
        self.router = (
            GatedRouter(particles.count, router.size, spread, router.replacement)
            if particles.count > 1
            else GatedRouter(1, 1, 0.0)
        )
        # The first images of each batch stay clean, and the rest are attacked.
        self.clean_images = max(1, round((1 - recipe.train.transfer.share) * recipe.train.batch_size))

    def forward(self, images: Tensor, labels: Tensor, sampled: Tensor, rng: PartRng) -> Tensor:
        """This part's share of the batch's loss."""
        clean = int((rng.places < self.clean_images).sum())
        loss = images.new_zeros(())
        if clean:
            loss = self.objective(images[:clean], labels[:clean], sampled) * clean / self.clean_images
        if self.settings.transfer.share:
            starts = rng.uniform(*images.shape[1:])[0]
            images = torch.cat([images[:clean], self._transferred(images[clean:], labels[clean:], starts[clean:])])
        if weight := self.settings.routed.weight:
            loss = loss + weight * self._routed_loss(images, labels, rng) / rng.batch_size
        return loss

    def _transferred(self, images: Tensor, labels: Tensor, starts: Tensor) -> Tensor:
        if not len(images):
            return images
        transfer, surrogate = self.settings.transfer, self.particles.public_model(self.precision)
        assert surrogate
        return pgd(surrogate, images, labels, Ball("linf", transfer.epsilon), transfer.steps, starts)

    def _routed_loss(self, images: Tensor, labels: Tensor, rng: PartRng) -> Tensor:
        particles, gates = self.particles, self.router.gates(1, len(images), rng.uniform)
        logits = particles.in_passes(lambda batch: particles.gated_logits(batch, gates), images, 1, self.precision)
        return F.cross_entropy(logits[0], labels, reduction="sum")
