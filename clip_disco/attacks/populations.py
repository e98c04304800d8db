"""One evolution strategy in one basis: draw probes around a centre, and move the centre away from the worse ones.

Every probe changes the whole image, and a regression over the probes averages a defence's noise away. No single
comparison is trusted, which is what stalls Square.
"""

import math
from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from clip_disco.attacks.bases import Basis
from clip_disco.attacks.norms import TINY, Ball, length, per_image, unit
from clip_disco.attacks.rng import Rng

SIGN_RATE, FASTEST_SIGN_RATE = 13.0, 4.0  # the first is divided by the root of the generations that a run has
MOST_LOG_ODDS = 2.5  # so that every sign still flips now and then
REOPENED_SHARE = 0.4
LOUDNESS = 3.0
PROBE_LENGTH = 1.0  # in radii
MEMORY = 3.0  # a direction averages over this many generations, times the root of those that its run has
RESCALINGS = 3


class Population(ABC):
    def __init__(self, basis: Basis, clean: Tensor, start: float = 0.0) -> None:
        self.basis, self.clean = basis, clean
        self.centre = clean.new_full((len(clean), *basis.grid), start)

    @abstractmethod
    def draw(self, indices: Tensor, count: int, rng: Rng) -> Tensor:
        """[count, R, *grid] members."""

    @abstractmethod
    def probes(self, indices: Tensor, members: Tensor, ball: Ball) -> Tensor:
        """The images of [n, R, *grid] `members`, as [n * R, C, H, W]. They may lie outside the ball."""

    @abstractmethod
    def learn(self, indices: Tensor, slopes: Tensor, generations: int) -> None:
        """Step against `slopes`, at the pace that suits a run of so many generations."""

    @abstractmethod
    def best(self, indices: Tensor, ball: Ball) -> Tensor:
        """The centre's images, within the ball."""

    def reopened(self, basis: Basis, keeps: float = REOPENED_SHARE) -> Self:
        """A population that starts where this one is, but is unsure enough to learn again."""
        other = type(self)(basis, self.clean)
        other.centre = keeps * F.interpolate(self.centre, basis.grid[1:], mode="nearest-exact")
        return other


class Signs(Population):
    """Under l-infinity. The centre holds half the log-odds of each cell's sign."""

    def draw(self, indices: Tensor, count: int, rng: Rng) -> Tensor:
        means = self.centre[indices].tanh()
        return torch.where(2 * rng.uniform(count, *means.shape) - 1 < means, 1.0, -1.0)

    def probes(self, indices: Tensor, members: Tensor, ball: Ball) -> Tensor:
        changes = self.basis.enlarged(members.flatten(0, 1), indices.repeat(len(members))).clamp_(-1, 1)
        return self._moved(indices, changes, ball)

    def loud_probes(self, indices: Tensor, members: Tensor, ball: Ball) -> Tensor:
        """Far outside the ball. Their answers rise above the noise, and hardening has not flattened the model there."""
        means = self.centre[indices].tanh()
        changes = self.basis.enlarged(means.lerp(members, LOUDNESS).flatten(0, 1), indices.repeat(len(members)))
        return self._moved(indices, changes, ball)

    def _moved(self, indices: Tensor, changes: Tensor, ball: Ball) -> Tensor:
        return (self.clean[indices] + ball.radius * changes.unflatten(0, (-1, len(indices)))).clamp_(0, 1).flatten(0, 1)

    def learn(self, indices: Tensor, slopes: Tensor, generations: int) -> None:
        rate = min(SIGN_RATE / math.sqrt(generations), FASTEST_SIGN_RATE)
        self.centre[indices] = (self.centre[indices] - rate * slopes).clamp_(-MOST_LOG_ODDS, MOST_LOG_ODDS)

    def best(self, indices: Tensor, ball: Ball) -> Tensor:
        return self.probes(indices, torch.where(self.centre[None, indices] < 0, -1.0, 1.0), ball)


class Directions(Population):
    """Under l2. The centre is a running mean of the slopes, and only its direction counts."""

    def draw(self, indices: Tensor, count: int, rng: Rng) -> Tensor:
        # In opposite pairs, which cancels the curvature that probes this large meet.
        half = rng.normal((count + 1) // 2, len(indices), *self.basis.grid)
        return torch.cat([half, -half])[:count]

    def probes(self, indices: Tensor, members: Tensor, ball: Ball) -> Tensor:
        noise = self.basis.enlarged(members.flatten(0, 1), indices.repeat(len(members)))
        noise = unit("l2", noise.expand(-1, *self.clean.shape[1:])).unflatten(0, members.shape[:2])
        return (self.best(indices, ball) + PROBE_LENGTH * ball.radius * noise).clamp_(0, 1).flatten(0, 1)

    def learn(self, indices: Tensor, slopes: Tensor, generations: int) -> None:
        self.centre[indices] = self.centre[indices].lerp(-slopes, 1 / max(MEMORY * math.sqrt(generations), 1))

    def best(self, indices: Tensor, ball: Ball) -> Tensor:
        clean = self.clean[indices]
        changes = ball.radius * unit("l2", self.basis.enlarged(self.centre[indices], indices).expand_as(clean))
        for _ in range(RESCALINGS):  # what the clipping takes from some pixels goes to the others
            reached = per_image(length("l2", (clean + changes).clamp_(0, 1) - clean))
            changes = changes * (ball.radius / reached.clamp_min(TINY)).clamp_max(2)
        return ball.project(clean, clean + changes)
