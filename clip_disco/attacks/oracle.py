"""An attack's only view of a model: it counts every query, enforces the budget and holds the attack's result."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from clip_disco.answers import Model
from clip_disco.attacks.eight_bits import LEVELS, EightBits
from clip_disco.attacks.norms import Ball
from clip_disco.config.attack import AttackSettings

VALUES_PER_CALL = 2**24  # bounds the memory of an attack that asks many questions about each image at once


class BudgetExceeded(RuntimeError):
    """An attack asked for more queries than an image has left."""


@dataclass(frozen=True)
class Task:
    answers: Callable[[Tensor, int], Tensor]  # the model: (queries, repeats) -> [repeats, R, ...]
    clean: Tensor
    labels: Tensor
    is_random: bool
    surrogate: Model | None = None  # the attacker's own model, which costs no query
    # Sees each image's count as it is about to be, and the number of new queries.
    before_charge: Callable[[Tensor, int], object] = lambda spent, new: None


class Oracle(ABC):
    balls: list[Ball]

    def __init__(self, task: Task, settings: AttackSettings) -> None:
        self.clean, self.labels, self.is_random = task.clean, task.labels, task.is_random
        self.surrogate = task.surrogate
        self.budget, self.repeats = settings.budget, settings.repeats
        self.resolution = 1 / LEVELS if settings.quantize else 0.0
        self.everyone = torch.arange(len(task.labels), device=task.clean.device)
        self.spent = torch.zeros_like(self.everyone)
        self.used = 0  # the most queries that any image has spent: the clock of a step-size schedule
        self._answers, self._before_charge = task.answers, task.before_charge
        self._eight_bits = EightBits(task.clean) if settings.quantize else None

    def left(self) -> Tensor:
        """How many more questions each image can afford. It is 0 once the image is surely broken."""
        return ((self.budget - self.spent) // self.repeats).masked_fill_(self.is_broken(), 0)

    def active(self, questions: int = 1) -> Tensor:
        """The indices of the images that can afford so many more questions."""
        return (self.left() >= questions).nonzero().flatten()

    def can_ask(self, indices: Tensor) -> Tensor:
        return self.left()[indices] > 0

    def questions_at_once(self, images: int) -> int:
        return max(1, VALUES_PER_CALL // (images * self.clean[0].numel()))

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

    def _ask(self, indices: Tensor, queries: Tensor, repeats: int, ball: Ball | None = None) -> Tensor:
        """[repeats, R, ...] answers. Row r of `queries` is charged to image `indices[r]`, `repeats` times."""
        spent = self.spent.index_add(0, indices, torch.ones_like(indices), alpha=repeats)
        if (used := int(spent.max())) > self.budget:
            raise BudgetExceeded(f"An attack went over its budget of {self.budget} queries")
        self._before_charge(spent, repeats * len(indices))
        self.spent, self.used = spent, used
        return self._answers(self._as_sent(indices, queries, ball), repeats)
