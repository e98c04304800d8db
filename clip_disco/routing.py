"""Draw a route for each image, and work out how often the drawn routes answer correctly."""

import math
import os
import random
from functools import lru_cache
from itertools import chain, combinations, combinations_with_replacement

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from clip_disco.answers import is_correct
from clip_disco.config.recipe import RouterSettings

MAX_LISTED_MEMBERS = 4_000_000  # subsets times their size; the paper's 5 of 40 has 3.3 million
SUMS_PER_PASS = 2**22


class SubsetRouter:
    """A fresh `size` of the first `particles` particles for each image."""

    def __init__(self, particles: int, size: int, replacement: bool = False, seed: int | None = None) -> None:
        self.particles, self.size, self.replacement = particles, size, replacement
        # Without a seed every draw comes from the operating system, so earlier routes cannot predict it.
        self._seeded = None if seed is None else random.Random(seed)

    @classmethod
    def from_settings(cls, settings: RouterSettings, particles: int, seed: int | None = None) -> "SubsetRouter":
        if particles == 1:
            return cls(1, 1)
        settings.check_fits(particles)
        return cls(particles, settings.size, settings.replacement, seed)

    def reseeded(self, seed: int) -> "SubsetRouter":
        return SubsetRouter(self.particles, self.size, self.replacement, seed)

    def __str__(self) -> str:
        return f"{self.size} of {self.particles}" + (" with replacement" if self.replacement else "")

    @property
    def subsets(self) -> int:
        """How many different answers an image can get."""
        return math.comb(self.particles + (self.size - 1) * self.replacement, self.size)

    @property
    def is_listable(self) -> bool:
        return self.subsets * self.size <= MAX_LISTED_MEMBERS

    def draw(self, images: int) -> Tensor:
        """[size, images] particle indices."""
        if self.replacement:
            members = self._random_words(images, self.size) % np.uint64(self.particles)
        else:
            members = self._random_words(images, self.particles).argsort(axis=1)[:, : self.size]
        # Sorted, so that one subset always sums in one order and gives one answer.
        return torch.from_numpy(np.sort(members, axis=1).astype(np.int64)).T

    def answer_from(self, logits: Tensor) -> Tensor:
        """[B, classes] answers of a fresh draw, from [K, B, classes] logits that are already known."""
        images = logits.shape[1]
        return logits[self.draw(images), torch.arange(images)].mean(0)

    def expected_accuracy(self, logits: Tensor, labels: Tensor, draws: int = 1000) -> Tensor:
        """[B] chance that a fresh answer is right (the paper's equation 12), from [K, B, classes] logits.

        Exact where the subsets can be listed, and otherwise the share of `draws` fresh subsets.
        """
        logits, labels = logits[: self.particles].cpu(), labels.cpu()
        # A mean of logits that all pick the label picks it too, so only disputed images need any subsets.
        accuracy = is_correct(logits, labels).all(0).double()
        for image in (accuracy == 0).nonzero().flatten().tolist():
            scores, label = logits[:, image], int(labels[image])
            contenders = ~(scores < scores[:, label, None]).all(0)
            scores, label = scores[:, contenders].contiguous(), int(contenders[:label].sum())
            members, chances = self._subsets(draws)
            step = max(1, SUMS_PER_PASS // scores.shape[1])
            sums = (F.embedding_bag(part, scores, mode="sum") for part in members.split(step))
            right = torch.cat([is_correct(part, torch.tensor(label)) for part in sums])
            accuracy[image] = 1.0 if right.all() else chances[right].sum()
        return accuracy

    def _subsets(self, draws: int) -> tuple[Tensor, Tensor]:
        if self.is_listable:
            return _list_subsets(self.particles, self.size, self.replacement)
        return self.draw(draws).T.contiguous(), torch.full((draws,), 1 / draws, dtype=torch.float64)

    def _random_words(self, rows: int, columns: int) -> np.ndarray:
        random_bytes = self._seeded.randbytes if self._seeded else os.urandom
        return np.frombuffer(random_bytes(8 * rows * columns), dtype="<u8").reshape(rows, columns)


@lru_cache(maxsize=4)
def _list_subsets(particles: int, size: int, replacement: bool) -> tuple[Tensor, Tensor]:
    """Every subset, as [subsets, size] sorted indices, and the chance of each."""
    choose = combinations_with_replacement if replacement else combinations
    members = np.fromiter(chain.from_iterable(choose(range(particles), size)), np.int64).reshape(-1, size)
    # A subset's weight is its number of orderings: dividing by the length of each run so far gives 1 / m!.
    weights, run = np.ones(len(members)), np.ones(len(members))
    for column in range(1, size):
        run = np.where(members[:, column] == members[:, column - 1], run + 1, 1)
        weights *= (column + 1) / run if replacement else 1
    return torch.from_numpy(members), torch.from_numpy(weights / weights.sum())
