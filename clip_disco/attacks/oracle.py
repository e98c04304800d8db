"""An attack's only view of a model: it counts every query, enforces the budget and holds the attack's result."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from clip_disco.answers import Model
from clip_disco.attacks.eight_bits import LEVELS, EightBits
from clip_disco.attacks.gate import Gate
from clip_disco.attacks.goal import Goal
from clip_disco.attacks.norms import Ball, Norm

VALUES_PER_CALL = 2**24  # bounds the memory of an attack that asks many questions about each image at once
# One wrong answer from a random model may be luck, and stopping there would return an image that is
# mostly classified correctly. After this many in a row, further queries have nothing left to gain.
WRONG_ANSWERS_TO_STOP = 100

Asking = Callable[[Tensor, Tensor, int], Tensor]  # whose queries they are, the queries, repeats -> [repeats, R, ...]


class BudgetExceeded(RuntimeError):
    """An attack asked for more queries than an image has left."""


@dataclass(frozen=True)
class Surrogate:
    """The attacker's own differentiable model, which costs no query."""

    network: Model  # alone
    defended: Model  # with the randomness that the victim's defence adds
    is_random: bool = False  # whether `defended` is


@dataclass(frozen=True)
class Task:
    answers: Callable[[Tensor, int], Tensor]  # the model: (queries, repeats) -> [repeats, R, ...]
    clean: Tensor
    goal: Goal
    norm: Norm
    radii: Sequence[float]
    budget: int
    is_random: bool
    quantize: bool = False
    trusts_luck: bool = False  # stop at the first wrong answer even of a random model, as `protocol=paper` does
    surrogate: Surrogate | None = None
    # Sees each image's count as it is about to be, and the number of new queries.
    before_charge: Callable[[Tensor, int], object] = lambda spent, new: None


class Budgeted:
    """What follows from `left`, which an oracle gives and a strategy may lower."""

    left: Any

    def active(self, questions: int = 1) -> Tensor:
        """The indices of the images that can afford so many more questions."""
        return (self.left() >= questions).nonzero().flatten()

    def can_ask(self, indices: Tensor) -> Tensor:
        return self.left()[indices] > 0


class Oracle(Budgeted, ABC):
    balls: list[Ball]
    smallest_step = 0.0  # the least share of the image that a step should change

    def __init__(self, task: Task) -> None:
        self.clean, self.goal, self.budget = task.clean, task.goal, task.budget
        self.is_random, self.surrogate = task.is_random, task.surrogate
        self.patience = WRONG_ANSWERS_TO_STOP if task.is_random and not task.trusts_luck else 1
        self.resolution = 1 / LEVELS if task.quantize else 0.0
        self.everyone = torch.arange(len(task.clean), device=task.clean.device)
        self.spent = torch.zeros_like(self.everyone)
        self.wins_in_a_row = torch.zeros_like(self.spent)
        self.used = 0  # the most queries that any image has spent: the clock of a step-size schedule
        self.gate = Gate(task.clean)
        self._answers: Asking = lambda indices, queries, repeats: task.answers(queries, repeats)
        self._before_charge = task.before_charge
        self._eight_bits = EightBits(task.clean) if task.quantize else None

    def guard_with(self, gate: Gate, answers: Asking) -> None:
        self.gate, self._answers = gate, answers

    def left(self) -> Tensor:
        """How many more questions each image can afford. It is 0 once the image is surely broken."""
        return (self.budget - self.spent).masked_fill_(self.is_broken() | self.gate.is_lost, 0)

    def questions_at_once(self, images: int) -> int:
        return max(1, VALUES_PER_CALL // (images * self.clean[0].numel()))

    def ask(self, indices: Tensor, queries: Tensor, repeats: int = 1, ball: Ball | None = None) -> Tensor:
        """[repeats, R, ...] answers. Row r of `queries` is charged to image `indices[r]`, `repeats` times."""
        self._charge(indices, repeats)
        return self._answers(indices, self._as_sent(indices, queries, ball), repeats)

    def fill(self, count: int) -> None:
        """Spend so many queries of each image that can afford them on unrelated images, to fill a guard's memory."""
        self._charge(indices := self.active(max(count, 1)), count)
        self.gate.fill(indices, count)

    def _charge(self, indices: Tensor, repeats: int) -> None:
        spent = self.spent.index_add(0, indices, torch.ones_like(indices), alpha=repeats)
        if (used := int(spent.max())) > self.budget:
            raise BudgetExceeded(f"An attack went over its budget of {self.budget} queries")
        self._before_charge(spent, repeats * len(indices))
        self.spent, self.used = spent, used

    def count_wins(self, indices: Tensor, wins: Tensor) -> None:
        """`wins` more answers about images within the radius have met the goal. 0 ends a run of them."""
        self.wins_in_a_row[indices] = (self.wins_in_a_row[indices] + wins) * (wins > 0)

    @abstractmethod
    def results(self, indices: Tensor) -> list[Tensor]:
        """For each ball, the best images so far."""

    def spent_for_each_ball(self) -> list[Tensor]:
        return [self.spent] * len(self.balls)

    @abstractmethod
    def is_broken(self) -> Tensor:
        """[B] whether further queries have nothing to gain."""

    def _as_sent(self, indices: Tensor, images: Tensor, ball: Ball | None = None) -> Tensor:
        return self._eight_bits(self.clean[indices], images, ball and ball.of(indices)) if self._eight_bits else images
