"""Ways to take a defence's noise out of its answers, learnt by repeating one query."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from clip_disco.attacks.goal import TINY
from clip_disco.attacks.score_oracle import fill_hidden

ABOVE_MEDIAN = 3  # a singular value this many times the median one is a direction of the noise
EXACT_GAP = 1e-2  # the noise has just that rank, where the next singular value is this far below the first


class NoiseFilter(ABC):
    def __init__(self, images: int, samples: int) -> None:
        self.images, self.samples = images, samples  # `samples` is how many repeats the next fit wants
        self.is_fitted = False

    def fit(self, indices: Tensor, repeats: Tensor) -> Tensor:
        """Learn from [n, R, classes] answers to the same R queries, and return their means."""
        filled = fill_hidden(repeats).nan_to_num(0.0, 0.0, 0.0)
        if not self.is_fitted:
            self.centre = filled.new_zeros(self.images, filled.shape[-1])
            self.shown = torch.zeros_like(self.centre)
            self.directions = filled.new_zeros(self.images, len(filled), filled.shape[-1])
            self.is_fitted = True
        self.centre[indices], self.shown[indices] = filled.mean(0), repeats.isfinite().all(0).to(filled.dtype)
        directions = self._learn(self._deviations(indices, filled).transpose(0, 1), self.shown[indices].sum(1))
        self.directions[indices] = 0
        self.directions[indices, : directions.shape[1]] = directions
        return self.centre[indices]

    def _deviations(self, indices: Tensor, answers: Tensor) -> Tensor:
        """From the centre, over the classes that every repeat showed, and without a shift of all scores."""
        shown = self.shown[indices]
        deviations = (answers - self.centre[indices]).nan_to_num(0.0, 0.0, 0.0) * shown
        return deviations - shown * deviations.sum(-1, keepdim=True) / shown.sum(-1, keepdim=True).clamp_min(1)

    @abstractmethod
    def _learn(self, deviations: Tensor, shown: Tensor) -> Tensor:
        """[R, n, classes] deviations over `shown` classes -> at most n directions for each image."""

    @abstractmethod
    def apply(self, indices: Tensor, answers: Tensor) -> Tensor:
        """[R, classes] answers with less noise."""

    def move_to(self, indices: Tensor, cleaned: Tensor, kept: Tensor) -> None:  # noqa: B027
        """Where `kept`, the attack's best images have changed to ones with these answers."""


class Denoiser(NoiseFilter):
    """Projects the noise's directions out. Where the noise has no sharp rank, it damps the strongest ones."""

    def _learn(self, deviations: Tensor, shown: Tensor) -> Tensor:
        _, sizes, directions = torch.linalg.svd(deviations, full_matrices=False)
        possible = (shown.long() - 1).clamp(1, deviations.shape[1] - 1)[:, None]
        self.rank = (sizes > ABOVE_MEDIAN * sizes.gather(1, possible // 2)).sum(1, keepdim=True)
        floor = sizes.gather(1, self.rank)
        if (floor <= EXACT_GAP * sizes[:, :1]).all():  # a few repeats then suffice, and can come more often
            self.samples = min(self.samples, 3 * int(self.rank.max()) + 4)
        return directions * (sizes / (sizes.square() + floor.square()).clamp_min(TINY).sqrt())[..., None]

    def apply(self, indices: Tensor, answers: Tensor) -> Tensor:
        directions = self.directions[indices]
        return answers - ((directions @ self._deviations(indices, answers)[..., None]).mT @ directions)[:, 0]


class Matcher(NoiseFilter):
    """Takes the nearest earlier answer to be of the same route, and subtracts that route's offset."""

    def _learn(self, deviations: Tensor, shown: Tensor) -> Tensor:
        return deviations

    def apply(self, indices: Tensor, answers: Tensor) -> Tensor:
        deviations, offsets = self._deviations(indices, answers), self.directions[indices]
        nearest = (offsets - deviations[:, None]).square().sum(-1).argmin(1)
        return answers - self.directions[indices, nearest]

    def move_to(self, indices: Tensor, cleaned: Tensor, kept: Tensor) -> None:
        self.centre[indices] = torch.where(kept[:, None], cleaned.nan_to_num(0.0, 0.0, 0.0), self.centre[indices])
