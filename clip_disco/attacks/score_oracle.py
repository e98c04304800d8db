"""The oracle of attacks that see scores. It judges their proposals, so every strategy combines with every attack."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clip_disco.attacks.goal import TINY
from clip_disco.attacks.norms import Ball, per_image
from clip_disco.attacks.oracle import Budgeted, Oracle, Task

Comparison = Callable[[Tensor, Tensor], Tensor]


class Reading(NamedTuple):
    """The answers to one query for each of R images."""

    scores: Tensor  # [R, classes], with stand-ins for those that an answer hides
    shown: Tensor | None  # [R, classes], unless all are
    wins: Tensor  # [R] how many answers there were if all met the goal, and otherwise 0


def fill_hidden(answers: Tensor) -> Tensor:
    """Stand-ins for the -inf scores of a top-k answer: the lowest shown or, if only one is, a share of the rest."""
    hidden = answers == -torch.inf
    if not hidden.any():
        return answers
    lowest = answers.masked_fill(hidden, torch.inf).amin(-1, keepdim=True)
    others = answers.shape[-1] - 1
    rest = (-lowest.expm1() / others).clamp_min(TINY).log()
    return torch.where(hidden, torch.where(hidden.sum(-1, keepdim=True) == others, rest, lowest), answers)


class ScoreSearch(Budgeted):
    """What attacks call. It is built from `read`, `prefers`, `difference` and `record`, which strategies refine."""

    ball: Any
    goal: Any
    read: Any
    prefers: Any
    difference: Any
    record: Any

    def climb(self, indices: Tensor, candidates: Tensor, keeps_ties: bool = False) -> Tensor:
        """Ask about one candidate for each image, keep those that beat the incumbent, and say which did."""
        return self._judge(indices, candidates, torch.le if keeps_ties else torch.lt)

    def move(self, indices: Tensor, candidates: Tensor) -> None:
        """Ask about one candidate for each image, and keep them all."""
        self._judge(indices, candidates, None)

    def slopes(self, indices: Tensor, ahead: Tensor, behind: Tensor) -> Tensor:
        """The margins of `ahead` minus those of `behind`. These probes may leave the ball, and are never kept."""
        both = indices.repeat(2)
        return self.difference(*self.goal.of(both).margins(self.read(both, torch.cat([ahead, behind])).scores).chunk(2))

    def losses(self, indices: Tensor, probes: Tensor) -> Tensor:
        """The log-odds against the goal, for probes that may leave the ball and are never kept."""
        scores, shown, _ = self.read(indices, probes)
        return self.goal.of(indices).log_odds(scores, shown)

    def _judge(self, indices: Tensor, candidates: Tensor, beats: Comparison | None) -> Tensor:
        reading = self.read(indices, candidates, 1, self.ball)
        margins = self.goal.of(indices).margins(reading.scores)
        kept = self.prefers(indices, margins, beats) if beats else torch.ones_like(indices, dtype=torch.bool)
        return self.record(indices, candidates, reading, margins, kept)


class ScoreOracle(Oracle, ScoreSearch):
    """Attacks minimise the margin: the label's score minus the best other. `best` is each image's incumbent.

    With several radii, the task holds its images once for each radius in turn.
    """

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        radii = task.radii
        of_each = per_image(self.clean.new_tensor(radii).repeat_interleave(len(self.clean) // len(radii)))
        self.ball = Ball(task.norm, of_each if len(radii) > 1 else radii[0])
        self.balls = [self.ball]
        self.best = self.clean.clone()
        self.best_margins = torch.full_like(self.everyone, torch.inf, dtype=self.clean.dtype)
        self.best_readings = torch.zeros_like(self.spent)  # fresh ones, since the lucky one that made it the best
        self.last_margins = self.best_margins  # of the candidates last judged

    def read(self, indices: Tensor, queries: Tensor, repeats: int = 1, ball: Ball | None = None) -> Reading:
        answers = self.ask(indices, queries, repeats, ball)
        filled, wins = fill_hidden(answers), repeats * self.goal.of(indices).is_met(answers).all(0)
        return Reading(filled.mean(0), None if filled is answers else (answers != -torch.inf).all(0), wins)

    def prefers(self, indices: Tensor, margins: Tensor, beats: Comparison) -> Tensor:
        return beats(margins, self.best_margins[indices])

    def difference(self, ahead: Tensor, behind: Tensor) -> Tensor:
        return ahead - behind

    def record(self, indices: Tensor, candidates: Tensor, reading: Reading, margins: Tensor, kept: Tensor) -> Tensor:
        """Make the `kept` candidates the incumbents, and say which became so."""
        self.count_wins(indices, reading.wins)
        self.last_margins, self.best_margins = margins, self.best_margins.to(margins.dtype)
        if not self.is_random:
            kept = kept | (reading.wins > 0)  # a lost tie is a success too
        # No boolean indexing on this path: each would make the CPU wait for a GPU.
        self.best[indices] = torch.where(per_image(kept), candidates, self.best[indices])
        self.best_margins[indices] = torch.where(kept, margins, self.best_margins[indices])
        self.best_readings[indices] *= ~kept
        return kept

    def results(self, indices: Tensor) -> list[Tensor]:
        return [self._as_sent(indices, self.best[indices], self.ball)]

    def is_broken(self) -> Tensor:
        return self.wins_in_a_row >= self.patience
