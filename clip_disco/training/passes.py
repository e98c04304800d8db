"""The passes over one batch, and their losses. docs/defence.md explains the hardened ones."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from clip_disco.attacks.norms import Ball
from clip_disco.config.recipe import Precision, Recipe
from clip_disco.data.unlabelled import NO_LABEL
from clip_disco.defences.routing import router_for
from clip_disco.defences.views import Views
from clip_disco.models.base import Particles
from clip_disco.training.objectives import Objective
from clip_disco.training.patterns import Patterns

TEMPERATURE = 0.5  # sharpens the clean answer that an attacked image should get
# Without a label, the anchor is this many times as strong, and fine tiles this many times as rare: resisting
# gradients is then out of reach, and the clean embedding is all there is to go by.
UNLABELLED_FACTOR = 10 / 3


@dataclass(frozen=True)
class PartRng:
    """Random draws for one part of a batch. They are made for the whole batch, so its division changes nothing."""

    generator: torch.Generator
    batch_size: int
    places: slice

    def uniform(self, shape: Sequence[int], device: torch.device) -> Tensor:
        return torch.rand(self.batch_size, *shape[1:], generator=self.generator, device=device)[self.places]

    def normal(self, shape: Sequence[int], device: torch.device) -> Tensor:
        return torch.randn(self.batch_size, *shape[1:], generator=self.generator, device=device)[self.places]


class Passes:
    """A clean pass, and then those that harden. Each sees a fresh view, and its backward pass sharpens the attack.

    Every particle sees every image, under the recipe's objective.
    """

    def __init__(self, particles: Particles, recipe: Recipe, precision: Precision, labels: np.ndarray) -> None:
        self.particles, self.precision, self.hardening = particles, precision, recipe.train.hardening
        self.count, self.views = 1 + recipe.passes, Views.of(recipe.router.views)
        self.objective = Objective(particles, recipe.train, precision)

    def __call__(self, images: Tensor, labels: Tensor, sampled: Tensor, ramp: float, rng: PartRng) -> Iterator[Tensor]:
        """The mean loss of each pass. The caller must differentiate one before it asks for the next."""
        views, losses = replace(self.views, draws=rng), self._losses(labels, sampled, rng)
        ball = Ball(self.hardening.norm, ramp * self.hardening.epsilon)
        patterns = Patterns(images, ball, self._fine_share(labels), rng) if self.count > 1 else None
        for remaining in reversed(range(self.count)):
            images = images.detach().requires_grad_(remaining > 0)
            yield losses(views(images))
            if patterns and images.grad is not None:
                patterns.add(images.grad)
                images = patterns.attacked()

    def _losses(self, labels: Tensor, sampled: Tensor, rng: PartRng) -> Callable[[Tensor], Tensor]:
        return lambda images: self.objective(images, labels, sampled)

    def _fine_share(self, labels: Tensor) -> Tensor | float:
        return self.hardening.fine_share


class RoutedPasses(Passes):
    """For hardened adapters. The clean pass trains the shared adapter, and tells the particles what to answer.

    They answer along routes that are drawn as they will be in service, so a pass costs the same for any K.
    """

    particles: Any

    def __init__(self, particles: Particles, recipe: Recipe, precision: Precision, labels: np.ndarray) -> None:
        super().__init__(particles, recipe, precision, labels)
        self.router = router_for(recipe.router, particles.count)
        # The unhardened answer counts as much as one image of the class. The last entry is that of NO_LABEL.
        sizes = np.bincount(labels[labels != NO_LABEL], minlength=len(particles.classes) + 1)
        self.label_weights = torch.tensor(1 - 1 / sizes.clip(1), dtype=torch.float32, device=particles.device)

    def _losses(self, labels: Tensor, sampled: Tensor, rng: PartRng) -> Callable[[Tensor], Tensor]:
        weights, known = self.label_weights[labels], labels.clamp_min(0)
        targets: list[Tensor] = []

        def clean(images: Tensor) -> Tensor:
            embeddings = self._embeddings(0.0, images, rng)[0]
            logits = self.particles.head(embeddings)
            own = (logits.detach() / TEMPERATURE).softmax(-1)
            targets.extend([own.lerp(F.one_hot(known, own.shape[1]).float(), weights[:, None]), embeddings.detach()])
            return (weights * F.cross_entropy(logits, known, reduction="none")).mean()

        def attacked(images: Tensor) -> Tensor:
            embeddings, (answers, anchors) = self._embeddings(1.0, images, rng), targets
            logits = self.particles.head(embeddings, learns=False).mean(0)
            drift = 1 - F.cosine_similarity(embeddings, anchors[None], dim=-1)
            return F.cross_entropy(logits, answers) + self.hardening.anchor * (self._label_lack(labels) * drift).mean()

        return lambda images: attacked(images) if targets else clean(images)

    def _fine_share(self, labels: Tensor) -> Tensor:
        return self.hardening.fine_share / self._label_lack(labels)

    def _label_lack(self, labels: Tensor) -> Tensor:
        """From 1 in a large class to `UNLABELLED_FACTOR` without a label."""
        return 1 + (UNLABELLED_FACTOR - 1) * (1 - self.label_weights[labels])

    def _embeddings(self, strength: float, images: Tensor, rng: PartRng) -> Tensor:
        particles, count = self.particles.scaled(strength), len(images)
        gates = self.router.gates(1, count, lambda *shape: rng.uniform((count, *shape), images.device)[None])
        return particles.in_passes(lambda batch: particles.embeddings(batch, gates), images, 1, self.precision).float()
