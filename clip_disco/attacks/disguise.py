"""The opponents who know the guard. They hide their probes, and regress the few answers that they get."""

import math
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from clip_disco.attacks.base import Attack
from clip_disco.attacks.bases import tiles
from clip_disco.attacks.disguises import DISGUISES, DRAWS, Kind, crop, disguised
from clip_disco.attacks.norms import TINY, per_image
from clip_disco.attacks.rng import Rng
from clip_disco.config.reading import OneOrMore

GROWTH, SHRINKING, MOST_STRENGTH = 0.06, 0.03, 1.5
ENOUGH_ANSWERS = 3  # under one disguise; fewer teach little, as the first only shows what the disguise itself does
ANSWERS_TO_MOVE, FORGETTING = 100, 0.001  # the probes' centre follows the estimate once that is worth following
ANSWERS_FOR_EACH_CELL, COARSE_WEIGHT = 2, 0.25
TRIES_SHARE, LAST_TRIES, REFUSALS_TO_GIVE_UP, TRIES_NOISE = 0.1, 5, 2, 0.1
KEPT_DESCRIPTORS, SHARPNESS = 64, 20.0


class Disguise(Attack):
    name = "disguise"
    section = "disguise"
    strategies = frozenset()
    knows_guard = True

    kinds: OneOrMore[Kind] = Field(default=list(DISGUISES))
    cells: PositiveInt = 7
    amplitude: PositiveFloat = 1.5

    def run(self, oracle: Any, rng: Rng) -> None:
        _Search(self, oracle, rng).run(oracle.budget)

    def offsets(self, search: _Search, indices: Tensor) -> Tensor | None:
        """What to add to the images under their new disguises."""
        return None


class DisguiseL2(Disguise):
    name = "disguise-l2"
    norm = "l2"


class DisguiseFlush(Disguise):
    """Works on many images in turn, and spends part of each one's budget on pushing his probes out of the memory."""

    name = "disguise-flush"
    section = ""

    images: PositiveInt = 64
    share: Annotated[float, Field(ge=0, lt=1)] = 0.8

    def run(self, oracle: Any, rng: Rng) -> None:
        search, spare = _Search(self, oracle, rng), int(self.share * oracle.budget)
        oracle.gate.work_in_turn(self.images)
        # Less than a whole flush still swells the traffic, which raises the thresholds.
        cost = min(math.ceil(oracle.gate.capacity / self.images), spare)
        flushes = spare // cost if cost else 0
        # A whole one is wasted before the first probe, and is worth most before the last tries.
        rounds = flushes + (cost * self.images >= oracle.gate.capacity)
        for done in range(rounds):
            if done or rounds == flushes:
                oracle.fill(cost)
            search.run((oracle.budget - flushes * cost) // rounds)
        search.run(oracle.budget)


class DisguiseOptimised(Disguise):
    """Adds to each disguise a pattern that takes the public backbone's descriptor away from his earlier ones."""

    name = "disguise-optimised"
    section = ""
    surrogate = "given"

    steps: PositiveInt = 4
    reach: PositiveFloat = 0.03

    def gradients(self, queries: int, is_random: bool) -> int:
        return self.steps * queries // ENOUGH_ANSWERS

    @torch.enable_grad()
    def offsets(self, search: _Search, indices: Tensor) -> Tensor | None:
        gate, images = search.oracle.gate, search.hidden(indices, search.oracle.clean[indices])
        if search.descriptors is None:
            if (clean := gate.describe(search.oracle.clean)) is None:
                return None
            search.descriptors = clean.detach()[:, None].repeat(1, KEPT_DESCRIPTORS, 1)
        offsets, earlier = torch.zeros_like(images), search.descriptors[indices]
        for _ in range(self.steps):
            found = gate.describe((images + offsets.requires_grad_()).clamp(0, 1))
            closeness = (SHARPNESS * (earlier @ found[:, :, None])).logsumexp(1).sum()
            step = 2 * self.reach / self.steps * torch.autograd.grad(closeness, offsets)[0].sign()
            offsets = (offsets.detach() - step).clamp_(-self.reach, self.reach)
        search.descriptors[indices] = torch.cat([earlier[:, :1], earlier[:, 2:], found.detach()[:, None]], 1)
        return offsets


class _Search:
    """An image keeps its disguise until it is refused. Answers are compared only under one, which cancels it."""

    def __init__(self, attack: Disguise, oracle: Any, rng: Rng) -> None:
        self.attack, self.oracle, self.rng, clean = attack, oracle, rng, oracle.clean
        self.basis, count = tiles(clean, attack.cells, attack.cells, is_smooth=True), len(clean)
        self.slopes, self.answers = clean.new_zeros(count, *self.basis.grid), clean.new_zeros(count)
        self.strength, self.allowed = clean.new_zeros(count), clean.new_tensor([k in attack.kinds for k in DISGUISES])
        self.descriptors: Tensor | None = None
        # Of each image's present disguise, and of the answers under it.
        self.strengths, self.draws = clean.new_zeros(count, len(DISGUISES)), clean.new_zeros(count, DRAWS)
        self.others, self.offsets = torch.zeros_like(clean), torch.zeros_like(clean)
        self.counts, self.mean_losses = clean.new_zeros(count), clean.new_zeros(count)
        self.mean_patterns = torch.zeros_like(self.slopes)

    def run(self, queries: int) -> None:
        """Try the result openly, probe, and try it again, with at most so many queries for each image."""
        oracle, tries = self.oracle, math.ceil(TRIES_SHARE * queries)
        end = (oracle.spent + queries).clamp_max(oracle.budget)
        self._try(oracle.spent + tries)
        while len(indices := self._before(end - min(tries, LAST_TRIES))):
            self._probe(indices)
            if self.answers[indices].median() > ANSWERS_FOR_EACH_CELL * self.slopes[0].numel():
                self._refine()
        self._try(end)

    def hidden(self, indices: Tensor, images: Tensor) -> Tensor:
        return disguised(images, self.others[indices], self.strengths[indices], self.draws[indices])

    def _before(self, end: Tensor) -> Tensor:
        return ((self.oracle.spent < end) & (self.oracle.left() > 0)).nonzero().flatten()

    def _step(self, indices: Tensor, values: Tensor) -> Tensor:
        """To the ball's surface, along [R, *grid] values."""
        return self.oracle.ball.of(indices).steepest(
            self.basis.enlarged(values, indices).expand_as(self.others[indices])
        )

    def _result(self, indices: Tensor, values: Tensor) -> Tensor:
        clean = self.oracle.clean[indices]
        return self.oracle.ball.of(indices).project(clean, clean + self._step(indices, values))

    def _try(self, end: Tensor) -> None:
        """One wrong answer within the radius is enough, as the guard gives it again."""
        oracle, refusals = self.oracle, torch.zeros_like(end)
        while len(indices := self._before(end * (refusals < REFUSALS_TO_GIVE_UP))):
            slopes = self.slopes[indices]
            spread = TRIES_NOISE * per_image(slopes.flatten(1).abs().mean(1)) + TINY
            oracle.move(indices, self._result(indices, spread * self.rng.normal(*slopes.shape) - slopes))
            refusals[indices] = (refusals[indices] + 1) * oracle.gate.refused[indices]

    def _probe(self, indices: Tensor) -> None:
        oracle, patterns = self.oracle, self.rng.signs(len(indices), *self.basis.grid)
        centres = per_image(self.answers[indices] / ANSWERS_TO_MOVE).clamp_max(1) * self._step(
            indices, -self.slopes[indices]
        )
        probes = (oracle.clean[indices] + centres + self.attack.amplitude * self._step(indices, patterns)).clamp_(0, 1)
        losses = oracle.losses(indices, (self.hidden(indices, probes) + self.offsets[indices]).clamp_(0, 1)).float()
        refused = oracle.gate.refused[indices]
        self._learn(indices[~refused], patterns[~refused], losses[~refused])
        if len(again := indices[refused & oracle.can_ask(indices)]):
            self._change_disguise(again)

    def _learn(self, indices: Tensor, patterns: Tensor, losses: Tensor) -> None:
        """Welford's update of the covariance between pattern and loss."""
        if not len(indices):
            return
        self.counts[indices] += 1
        self.answers[indices] += 1
        surprises = losses - self.mean_losses[indices]
        self.mean_losses[indices] += surprises / self.counts[indices]
        self.mean_patterns[indices] += (patterns - self.mean_patterns[indices]) / per_image(self.counts[indices])
        found = per_image(surprises) * (patterns - self.mean_patterns[indices])
        self.slopes[indices] = (1 - FORGETTING) * self.slopes[indices] + found
        learnt = indices[self.slopes[indices].flatten(1).any(1)]
        if len(learnt):
            self.oracle.best[learnt] = self._result(learnt, -self.slopes[learnt])

    def _refine(self) -> None:
        """Few answers suit a coarse grid. Where a guard lets many through, they pay for a finer one."""
        if (finer := self.basis.finer()) != self.basis:
            self.basis, self.slopes = finer, COARSE_WEIGHT * F.interpolate(self.slopes, finer.grid[1:], mode="bilinear")
            self.counts, self.mean_patterns = torch.zeros_like(self.counts), torch.zeros_like(self.slopes)

    def _change_disguise(self, indices: Tensor) -> None:
        rng, count, photos = self.rng, len(indices), self.oracle.gate.photos
        change = torch.where(self.counts[indices] < ENOUGH_ANSWERS, GROWTH, -SHRINKING)
        strength = self.strength[indices] = (self.strength[indices] + change).clamp(GROWTH, MOST_STRENGTH)
        # One kind in full and a little of the others, so that the disguises differ in more than their numbers.
        shares = (rng.uniform(count, len(DISGUISES)) + TINY) * self.allowed
        self.strengths[indices] = strength[:, None] * (shares / shares.amax(1, keepdim=True)).square()
        self.draws[indices], own = 2 * rng.uniform(2, count, DRAWS) - 1
        others = photos[rng.below(len(photos), count)]
        self.others[indices] = crop(others, others, torch.ones_like(strength), own)
        self.counts[indices] = self.mean_losses[indices] = self.mean_patterns[indices] = 0
        if (offsets := self.attack.offsets(self, indices)) is not None:
            self.offsets[indices] = offsets
