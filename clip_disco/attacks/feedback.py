"""What an evolution attack learns from scores or from labels, and how it keeps the best of several populations."""

from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from clip_disco.attacks.norms import ROUNDING, Ball, per_image
from clip_disco.attacks.populations import Population, Signs

SMOOTHING = 0.5  # the weight of the latest generation in a population's level, against a random model
FIRST_SCALE, LEAST_SCALE = 2.0, 0.4  # of probes that ask for labels, in radii
SCALE_RATE, HASTE = 0.45, 0.3  # of its log; the second is added while large probes get no wrong answer
RIGHT_SHARE = 0.6


class Feedback(ABC):
    slowness = 1  # how many generations teach as much as one with scores

    def __init__(self, oracle: Any) -> None:
        self.oracle = oracle
        self._unknown = torch.full((len(oracle.clean),), torch.inf, device=oracle.clean.device)
        self._levels: dict[Population, Tensor] = defaultdict(self._unknown.clone)
        self._best_levels = self._unknown.clone()

    def start(self) -> Tensor | None:
        """The perturbations that a strategy has found already."""
        return None

    def level(self, population: Population) -> Tensor:
        """[B] how far it is from its goal."""
        return self._levels[population]

    @abstractmethod
    def losses(self, population: Population, indices: Tensor, members: Tensor) -> Tensor:
        """[n, R] for [n, R, *grid] members."""

    def observe(self, population: Population, indices: Tensor, losses: Tensor) -> None:  # noqa: B027
        """Take in a whole generation's losses."""

    @abstractmethod
    def offer(self, population: Population, indices: Tensor) -> None:
        """Ask about its centre, and make that the result where it beats every other population's."""


class ScoreFeedback(Feedback):
    def __init__(self, oracle: Any) -> None:
        super().__init__(oracle)
        self._best_levels = oracle.best_margins.float().clone()

    def start(self) -> Tensor | None:
        changes = self.oracle.best - self.oracle.clean
        return changes if changes.any() else None

    def losses(self, population: Population, indices: Tensor, members: Tensor) -> Tensor:
        made = population.probes
        if self.oracle.smallest_step and isinstance(population, Signs):
            made = population.loud_probes
        probes = made(indices, members, self.oracle.ball.of(indices))
        return self.oracle.losses(indices.repeat(len(members)), probes).view(len(members), -1)

    def offer(self, population: Population, indices: Tensor) -> None:
        oracle = self.oracle
        held, centres = oracle.best[indices], population.best(indices, oracle.ball.of(indices))
        sums, counts = torch.zeros_like(self._unknown[indices]), torch.zeros_like(indices)
        rows = torch.arange(len(indices), device=indices.device)
        while len(rows):  # ask again while the answers are wrong, until the oracle is sure
            oracle.move(indices[rows], centres[rows])
            sums[rows] += oracle.last_margins.float()
            counts[rows] += 1
            rows = rows[(oracle.wins_in_a_row[indices[rows]] > 0) & oracle.can_ask(indices[rows])]
        before, margins = self._levels[population][indices], sums / counts
        weight = 1 - (1 - SMOOTHING) ** counts if oracle.is_random else 1.0
        levels = self._levels[population][indices] = torch.where(before.isinf(), margins, before.lerp(margins, weight))
        # Against a random model the leader's level follows it, or one lucky reading would stand for ever.
        leads = (before == self._best_levels[indices]) & oracle.is_random
        taken = leads | (levels <= self._best_levels[indices]) | oracle.is_broken()[indices]
        self._best_levels[indices] = torch.where(taken, levels, self._best_levels[indices])
        oracle.best[indices] = torch.where(per_image(taken), centres, held)


class LabelFeedback(Feedback):
    """Labels teach most where about half are wrong, so probes are scaled to that. The scale's log is the level."""

    slowness = 5

    def __init__(self, oracle: Any) -> None:
        super().__init__(oracle)
        self._radii = oracle.clean.new_tensor(sorted(ball.radius for ball in oracle.balls))
        widest = 1.0 if oracle.norm == "linf" else oracle.clean[0].numel() ** 0.5
        self._most = max(widest / float(self._radii[0]), FIRST_SCALE)

    def losses(self, population: Population, indices: Tensor, members: Tensor) -> Tensor:
        oracle, radii = self.oracle, self._radii[0] * self._scales(population, indices)
        probes = population.probes(indices, members, Ball(oracle.norm, per_image(radii)))
        wrong = oracle.is_adversarial(indices.repeat(len(members)), probes).view(len(members), -1)
        if not oracle.is_random:
            any_wrong, first = wrong.max(0)
            rows = any_wrong.nonzero().flatten()
            oracle.keep(indices[rows], probes[first[rows] * len(indices) + rows])
        return (~wrong).float()

    def observe(self, population: Population, indices: Tensor, losses: Tensor) -> None:
        scales = self._scales(population, indices)
        hurries = losses.all(0) & (scales >= FIRST_SCALE)
        scales = scales * (SCALE_RATE * (losses.mean(0) - RIGHT_SHARE) + HASTE * hurries).exp()
        leads = self._levels[population][indices] == self._best_levels[indices]
        levels = self._levels[population][indices] = scales.clamp(LEAST_SCALE, self._most).log()
        self._best_levels[indices] = torch.where(leads, levels, levels.minimum(self._best_levels[indices]))

    def offer(self, population: Population, indices: Tensor) -> None:
        oracle = self.oracle
        if not oracle.is_random:  # try the largest radius that still holds
            holding = (self._radii + ROUNDING < oracle.distances[indices, None]).sum(1).clamp_min(1)
            centres = population.best(indices, Ball(oracle.norm, per_image(self._radii[holding - 1])))
            wrong = oracle.is_adversarial(indices, centres)
            return oracle.keep(indices[wrong], centres[wrong])
        centres = population.best(indices, Ball(oracle.norm, self._radii[0]))
        rows = torch.arange(len(indices), device=indices.device)
        while len(rows):  # ask again while the answers are wrong, until the oracle is sure
            wrong = oracle.is_adversarial(indices[rows], centres[rows])
            oracle.count_wins(indices[rows], wrong.long())
            rows = rows[wrong & oracle.can_ask(indices[rows])]
        taken = (self._levels[population][indices] <= self._best_levels[indices]) | oracle.is_broken()[indices]
        oracle.aim(indices[taken], centres[taken])

    def _scales(self, population: Population, indices: Tensor) -> Tensor:
        """A new population starts at the leader's scale, if that is above the usual first."""
        own, first = self._levels[population][indices], self._best_levels[indices].exp().nan_to_num(posinf=0.0)
        return torch.where(own.isinf(), first.clamp_min(FIRST_SCALE), own.exp())
