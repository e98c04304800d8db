"""An attack's only view of a model: it counts every query and enforces the budget."""

from collections.abc import Callable

import torch
from torch import Tensor

from clip_disco.answers import is_correct, margin

Model = Callable[[Tensor], Tensor]

# One wrong answer from a random model may be luck, and stopping there would return an image that is
# mostly classified correctly. After this many in a row, further queries have nothing left to gain.
WRONG_ANSWERS_TO_STOP = 100


class BudgetExceeded(RuntimeError):
    """An attack asked for more queries than an image has left."""


class Oracle:
    def __init__(
        self,
        model: Model,
        labels: Tensor,
        budget: int,
        is_random: bool,
        on_queries: Callable[[int], object] = lambda count: None,
    ) -> None:
        self.budget = budget
        self.spent = torch.zeros_like(labels)
        self._model, self._labels, self._on_queries = model, labels, on_queries
        self._wrong_in_a_row = torch.zeros_like(labels)
        self._patience = WRONG_ANSWERS_TO_STOP if is_random else 1

    def active(self) -> Tensor:
        """The indices of the images that have queries left and are not yet surely broken."""
        return ((self.spent < self.budget) & (self._wrong_in_a_row < self._patience)).nonzero().flatten()

    def margins(self, indices: Tensor, queries: Tensor) -> Tensor:
        """The label's logit minus the best other, negative just when the answer is wrong.

        Row r of `queries` is charged to image `indices[r]`.
        """
        spent = self.spent + indices.bincount(minlength=len(self.spent))
        if (spent > self.budget).any():
            raise BudgetExceeded(f"An attack went over its budget of {self.budget} queries")
        self.spent = spent
        logits, labels = self._model(queries), self._labels[indices]
        self._on_queries(len(indices))
        margins, correct = margin(logits, labels), is_correct(logits, labels)
        self._wrong_in_a_row[indices] = torch.where(correct, 0, self._wrong_in_a_row[indices] + 1)
        # A lost tie or a NaN is a success too, and the attack must keep it.
        below_zero = -torch.finfo(margins.dtype).tiny
        return torch.where(correct, margins.nan_to_num(0.0), margins.nan_to_num(below_zero).clamp_max(below_zero))
