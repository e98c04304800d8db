"""The paper's router: the mean logits of a random subset of whole particles."""

from functools import lru_cache
from itertools import chain, combinations, combinations_with_replacement

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from clip_disco.answers import is_correct
from clip_disco.config.recipe import Precision
from clip_disco.defences.routing.base import Router, Uniform
from clip_disco.models.base import Particles
from clip_disco.models.gates import Gates, fixed_gates

MAX_LISTED_MEMBERS = 4_000_000  # subsets times their size; the paper's 5 of 40 has 3.3 million
SUMS_PER_PASS = 2**22


class SubsetRouter(Router):
    def __init__(self, particles: int, size: int, replacement: bool = False, seed: int | None = None) -> None:
        super().__init__(particles, size, replacement, seed)
        self.is_listable = self.subsets * size <= MAX_LISTED_MEMBERS

    def draw(self, images: int) -> Tensor:
        """[size, images] particle indices."""
        if self.replacement:
            members = self._random_words(images, self.size) % np.uint32(self.particles)
        else:
            members = self._random_words(images, self.particles).argsort(axis=1)[:, : self.size]
        # Sorted, so that one subset always sums in one order and gives one answer.
        return torch.from_numpy(np.sort(members, axis=1).astype(np.int64)).T

    def gates(self, routes: int, images: int, uniform: Uniform) -> Gates:
        ends = self._drawn(uniform).cumsum(-1)
        members = (ends <= torch.arange(self.size, device=ends.device)[:, None, None, None]).sum(-1)
        return fixed_gates(F.one_hot(members.flatten(0, 1), self.particles))

    def answers(
        self, particles: Particles, images: Tensor, repeats: int, precision: Precision, known: Tensor | None = None
    ) -> Tensor:
        count = len(images)
        if known is None and not self.is_random:
            return particles.all_logits(images, precision, first=self.particles).mean(0).expand(repeats, -1, -1)
        members = self.draw(repeats * count).reshape(self.size * repeats, count)
        if known is None and len(members) > self.particles:  # then each particle once is the fewer passes
            known = particles.all_logits(images, precision, first=self.particles)
        logits = particles(images, members, precision) if known is None else known[members, torch.arange(count)]
        return logits.unflatten(0, (self.size, repeats)).mean(0)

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
        return np.frombuffer(self._stream.randbytes(4 * rows * columns), dtype="<u4").reshape(rows, columns)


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
