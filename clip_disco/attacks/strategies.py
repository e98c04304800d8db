"""Strategies adapt an attack to a defence. Each wraps the oracle and looks like one, so the attack need not know."""

from typing import Any

import torch
from torch import Tensor

from clip_disco.attacks.noise_filters import NoiseFilter
from clip_disco.attacks.norms import Ball
from clip_disco.attacks.score_oracle import Comparison, Reading, ScoreSearch

QUERIES_FOR_EACH_REPEAT = 8  # so a filter's repeats take an eighth of the budget
REJECTIONS_TO_REMEASURE, REJECTIONS_TO_TURN = 4, 16
AAA_JUMP = 3.0  # half of AAA's period: a larger change of margin has crossed into another one


class Strategy(ScoreSearch):
    """Whatever a strategy does not define is its inner oracle's."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


class Averaging(Strategy):
    """Expectation over transformation: each question is asked `samples` times."""

    def __init__(self, inner: Any, samples: int) -> None:
        super().__init__(inner)
        self.samples = samples

    def left(self) -> Tensor:
        return self.inner.left() // self.samples

    def read(self, indices: Tensor, queries: Tensor, repeats: int = 1, ball: Ball | None = None) -> Reading:
        return self.inner.read(indices, queries, repeats * self.samples, ball)

    def is_adversarial(self, indices: Tensor, queries: Tensor, repeats: int = 1) -> Tensor:
        return self.inner.is_adversarial(indices, queries, repeats * self.samples)


class LargeSteps(Strategy):
    """Small steps drown in a defence's noise."""

    def __init__(self, inner: Any, share: float) -> None:
        super().__init__(inner)
        self.smallest_step = share


class Filtering(Strategy):
    """Repeats the incumbent now and then, to learn the noise and take it out of later answers."""

    def __init__(self, inner: Any, noise_filter: NoiseFilter) -> None:
        super().__init__(inner)
        self._filter, self._next_fit = noise_filter, 0

    def read(self, indices: Tensor, queries: Tensor, repeats: int = 1, ball: Ball | None = None) -> Reading:
        reading = self.inner.read(indices, queries, repeats, ball)
        if not self._filter.is_fitted:
            return reading
        return reading._replace(scores=self._filter.apply(indices, reading.scores))

    def record(self, indices: Tensor, candidates: Tensor, reading: Reading, margins: Tensor, kept: Tensor) -> Tensor:
        kept = self.inner.record(indices, candidates, reading, margins, kept)
        if self._filter.is_fitted:
            self._filter.move_to(indices, reading.scores, kept)
        if self.used >= self._next_fit:
            self._fit()
        return kept

    def _fit(self) -> None:
        samples = self._filter.samples
        # A fit must leave queries that gain from it.
        indices = ((self.left() > 0) & (self.budget - self.spent > 2 * samples)).nonzero().flatten()
        if len(indices):
            means = self._filter.fit(indices, self.ask(indices, self.best[indices], samples, self.ball))
            self.best_margins[indices], self.best_readings[indices] = self.goal.of(indices).margins(means), samples
        self._next_fit = self.used + (QUERIES_FOR_EACH_REPEAT - 1) * self._filter.samples


class _CountsRejections(Strategy):
    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        self._rejections = torch.zeros_like(inner.spent)  # since each image's incumbent last changed

    def record(self, indices: Tensor, candidates: Tensor, reading: Reading, margins: Tensor, kept: Tensor) -> Tensor:
        kept = self.inner.record(indices, candidates, reading, margins, kept)
        self._rejections[indices] = (self._rejections[indices] + 1) * ~kept
        return kept


class Reversing(_CountsRejections):
    """AAA shows a falling margin as rising, until it jumps to the period below."""

    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        self._backwards = torch.ones_like(inner.spent, dtype=torch.bool)

    def prefers(self, indices: Tensor, margins: Tensor, beats: Comparison) -> Tensor:
        incumbent = self.best_margins[indices]
        # With few classes AAA cannot bend a small margin, so an attack that stalls on one turns round.
        stalled = self._rejections[indices] % REJECTIONS_TO_TURN == REJECTIONS_TO_TURN - 1
        self._backwards[indices] ^= stalled & (incumbent < AAA_JUMP)
        change = margins - incumbent
        rises_or_jumps = ((change > 0) & (change < AAA_JUMP)) | (change < -AAA_JUMP)
        is_bent = self._backwards[indices] & (incumbent > 0) & (margins > 0)
        return torch.where(is_bent, rises_or_jumps, self.inner.prefers(indices, margins, beats))

    def difference(self, ahead: Tensor, behind: Tensor) -> Tensor:
        slopes = self.inner.difference(ahead, behind)
        return torch.where(slopes.abs() > AAA_JUMP, 0, -slopes)


class Remeasuring(_CountsRejections):
    """A reading that won was probably lucky, and would block every later step. This replaces it with fresh ones."""

    def record(self, indices: Tensor, candidates: Tensor, reading: Reading, margins: Tensor, kept: Tensor) -> Tensor:
        kept = super().record(indices, candidates, reading, margins, kept)
        due = indices[(self._rejections[indices] % REJECTIONS_TO_REMEASURE == 0) & self.can_ask(indices)]
        if len(due):
            fresh = self.goal.of(due).margins(self.read(due, self.best[due], 1, self.ball).scores)
            self.best_readings[due] += 1
            self.best_margins[due] += (fresh - self.best_margins[due]) / self.best_readings[due]
        return kept
