"""Baselines that add noise to a classifier: to its input (RND), to its features (RF), or under a vote (RBC)."""

import copy
from abc import abstractmethod
from typing import Self

import torch
from torch import Tensor

from clip_disco.answers import predicted
from clip_disco.config.recipe import Precision
from clip_disco.defences.base import Classifier, Defence
from clip_disco.seeds import derive_seed

VALUES_PER_PASS = 2**22  # of the copies of a batch that are answered together


class NoisyDefence(Defence):
    noise: float

    def __init__(self, inner: Classifier, noise: float, device: torch.device) -> None:
        self.inner, self.noise, self.device = inner, noise, device
        self.is_random, self.gives_scores = inner.is_random or noise > 0, inner.gives_scores
        self.has_bf16, self.router = inner.has_bf16, inner.router
        self._generator = torch.Generator(device)
        self._generator.seed()

    def variant(self, seed: int | None, precision: Precision = "fp32") -> Self:
        other = copy.copy(self)
        other.inner = self.inner.variant(seed, precision)
        if seed is not None:
            other._generator = torch.Generator(self.device).manual_seed(derive_seed(seed, "noise"))
        return other

    def answers(self, images: Tensor, repeats: int) -> Tensor:
        most = max(1, VALUES_PER_PASS // images.numel())
        copies = (images.repeat(min(most, repeats - done), 1, 1, 1) for done in range(0, repeats, most))
        return torch.cat([self._noisy_answer(batch) for batch in copies]).unflatten(0, (repeats, len(images)))

    def settings(self) -> tuple:
        return self.noise, self.inner.settings()

    @abstractmethod
    def _noisy_answer(self, images: Tensor) -> Tensor: ...

    def _add_gaussian(self, values: Tensor) -> Tensor:
        return torch.randn(values.shape, generator=self._generator, device=self.device).mul_(self.noise).add_(values)


class InputNoise(NoisyDefence):
    """RND (Qin et al., NeurIPS 2021). `noise` is a standard deviation in pixel units."""

    def _noisy_answer(self, images: Tensor) -> Tensor:
        return self.inner.answers(self._add_gaussian(images).clamp_(0, 1), 1)[0]


class FeatureNoise(NoisyDefence):
    """RF (Nguyen et al., ICLR 2024). `noise` is one absolute standard deviation for all stages."""

    def _noisy_answer(self, images: Tensor) -> Tensor:
        return self.inner.disturbed(images, self._add_gaussian)


class RegionVote(NoisyDefence):
    """RBC (Cao and Gong, ACSAC 2017): the commonest label among `votes` points of a cube of radius `noise`."""

    def __init__(self, inner: Classifier, noise: float, device: torch.device, votes: int) -> None:
        super().__init__(inner, noise, device)
        self.votes, self.gives_scores = votes, False

    def answers(self, images: Tensor, repeats: int) -> Tensor:
        return torch.stack([self._vote(images) for _ in range(repeats)])

    def settings(self) -> tuple:
        return super().settings(), self.votes

    def _vote(self, images: Tensor) -> Tensor:
        majority = self.votes // 2 + 1
        first = super().answers(images, majority)
        winners, disputed = first[0].clone(), (first != first[0]).any(0)
        if disputed.any():  # elsewhere the remaining votes could change nothing
            rest = [super().answers(images[disputed], self.votes - majority)] if self.votes > majority else []
            winners[disputed] = torch.cat([first[:, disputed], *rest]).mode(0).values
        return winners

    def _noisy_answer(self, images: Tensor) -> Tensor:
        offsets = torch.rand(images.shape, generator=self._generator, device=self.device).sub_(0.5)
        return predicted(self.inner.answers(images.add(offsets, alpha=2 * self.noise).clamp_(0, 1), 1)[0])
