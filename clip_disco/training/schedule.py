"""What each step trains on, and at which rate. All of it follows from the seed and the step alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from clip_disco.config.recipe import Recipe
from clip_disco.data.augment import NOISE_VALUES
from clip_disco.errors import DiscoError
from clip_disco.seeds import derive_seed

RAMP = 0.25  # of the steps
FEWEST_HARDENED, MOST_EPOCHS = 1500, 10


def usual_epochs(recipe: Recipe, images: int) -> float:
    """One, or more where so few images would leave adapters barely hardened."""
    return min(max(1.0, FEWEST_HARDENED / images), MOST_EPOCHS) if recipe.hardens_adapters else 1.0


@dataclass(frozen=True)
class Schedule:
    """`train.batch_size` is the global batch: processes and accumulation only divide it."""

    recipe: Recipe
    labels: np.ndarray
    process: int = 0
    processes: int = 1

    def __post_init__(self) -> None:
        train = self.recipe.train
        if train.batch_size < self.processes * train.accumulation:
            raise DiscoError(
                f"train.batch_size is {train.batch_size}: too few images for {self.processes} processes "
                f"with train.accumulation={train.accumulation}"
            )

    @property
    def steps_per_epoch(self) -> float:
        return len(self.labels) / self.recipe.train.batch_size

    @property
    def steps(self) -> int:
        steps = math.ceil(round((self.recipe.train.epochs or 1) * self.steps_per_epoch, 9))
        return min(steps, self.recipe.train.max_steps or steps)

    def validates_after(self, step: int) -> bool:
        """`step` counts from 1. By default, once an epoch, and at most 20 times, unless the run hardens."""
        train = self.recipe.train
        if self.recipe.passes and not train.validate_every:
            return False
        every = train.validate_every or math.ceil(max(self.steps_per_epoch, self.steps / 20))
        return step % every == 0 or step == self.steps

    def attack_share(self, step: int) -> float:
        """Of hardening's radius. A full attack on an untrained model teaches it only to be unsure."""
        return min(1.0, step / (RAMP * self.steps))

    def learning_rate(self, step: int) -> float:
        """A linear warm-up, then a cosine towards zero. `step` counts from 1."""
        train = self.recipe.train
        warmup = round(train.warmup * self.steps)
        if step <= warmup:
            return train.lr * step / warmup
        return train.lr * (1 + math.cos(math.pi * (step - 1 - warmup) / (self.steps - warmup))) / 2

    def own_parts(self) -> list[np.ndarray]:
        """The places in each global batch that this process runs, one array for each pass."""
        train = self.recipe.train
        parts = np.array_split(np.arange(train.batch_size), self.processes * train.accumulation)
        return parts[self.process :: self.processes]

    def positions(self, done: int = 0) -> Iterator[np.ndarray]:
        """The images of this process's passes after step `done`. A batch may span two epochs, so every one is full."""
        size, parts = self.recipe.train.batch_size, self.own_parts()
        epoch, seen = divmod(done * size, len(self.labels))
        waiting, epoch = self._epoch_order(epoch)[seen:], epoch + 1
        for _ in range(done, self.steps):
            while len(waiting) < size:
                waiting, epoch = np.concatenate([waiting, self._epoch_order(epoch)]), epoch + 1
            batch, waiting = waiting[:size], waiting[size:]
            yield from (batch[part] for part in parts)

    def augmentation_noise(self, step: int) -> Tensor:
        generator = torch.Generator().manual_seed(derive_seed(self.recipe.seed, "augment", step))
        return torch.rand(self.recipe.train.batch_size, NOISE_VALUES, generator=generator)

    def seed(self, step: int) -> int:
        """For the step's views, routes and patterns."""
        return derive_seed(self.recipe.seed, "routes", step)

    def sampled_particle(self, step: int) -> int:
        return derive_seed(self.recipe.seed, "sampled particle", step) % self.recipe.model.particles

    def _epoch_order(self, epoch: int) -> np.ndarray:
        generator = np.random.default_rng(derive_seed(self.recipe.seed, "order", epoch))
        if not self.recipe.data.balance:
            return generator.permutation(len(self.labels))
        _, classes, sizes = np.unique(self.labels, return_inverse=True, return_counts=True)
        weights = 1 / sizes[classes]
        return generator.choice(len(weights), len(weights), p=weights / weights.sum())
