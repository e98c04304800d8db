"""Baselines that add noise to a model: to its input (RND), to its features (RF), or under a vote (RBC)."""

from contextlib import suppress
from typing import Self

import torch
from torch import Tensor

from clip_disco.answers import predicted, repeated
from clip_disco.config.recipe import Precision
from clip_disco.defences.base import Defence, Materials, NoiseSource
from clip_disco.defences.draws import Draws
from clip_disco.errors import DiscoError
from clip_disco.fingerprints import digest
from clip_disco.models.base import Hook
from clip_disco.seeds import derive_seed


class AddedNoise(NoiseSource):
    strengths = (0.02, 1e-4, 1.0)
    noise: float

    def __init__(self, inner: Defence, noise: float = 0.0) -> None:
        super().__init__(inner)
        self.noise, self.is_random = noise, inner.is_random or noise > 0
        self.has_bf16, self.scores_may_mislead, self.routing = inner.has_bf16, inner.scores_may_mislead, inner.routing
        self._draws = Draws()

    @classmethod
    def build(cls, materials: Materials) -> Defence:
        return materials.calibrated(cls(materials.disco if cls.needs_set else materials.undefended))

    def with_strength(self, strength: float) -> Self:
        return self.replaced(noise=strength, is_random=self.inner.is_random or strength > 0)

    def variant(self, seed: int | None, precision: Precision = "fp32") -> Self:
        other = super().variant(seed, precision)
        if seed is not None:
            other._draws = Draws(derive_seed(seed, "noise"))
        return other

    def answers(self, images: Tensor, repeats: int) -> Tensor:
        return repeated(self, images, repeats)

    def identity(self, examples: Tensor) -> str:
        return digest(self.title(), self.noise, self.inner.identity(examples))

    def _add_gaussian(self, values: Tensor) -> Tensor:
        return values.add(self._draws.normal(values.shape, values.device), alpha=self.noise)


class InputNoise(AddedNoise):
    """RND (Qin et al., NeurIPS 2021). `noise` is a standard deviation in pixel units."""

    name = "rnd"

    def forward(self, images: Tensor) -> Tensor:
        return self.inner.answers(self._add_gaussian(images).clamp_(0, 1), 1)[0]

    def observed(self, images: Tensor, hook: Hook) -> Tensor:
        return self.inner.observed(self._add_gaussian(images).clamp_(0, 1), hook)


class NoisyDisco(InputNoise):
    name = "disco-rnd"
    needs_set = True


class FeatureNoise(AddedNoise):
    """RF (Nguyen et al., ICLR 2024). `noise` is one absolute standard deviation for all stages."""

    name = "rf"
    strengths = (0.02, 1e-5, 100.0)

    def forward(self, images: Tensor) -> Tensor:
        return self.inner.with_hook(images, self._add_gaussian)

    def observed(self, images: Tensor, hook: Hook) -> Tensor:
        return self.inner.with_hook(images, lambda features: self._add_gaussian(hook(features)))

    def around(self, network: Defence, examples: Tensor) -> Defence:
        # In a network of another design the same level could drown the features, and weaken the attack.
        is_alike = network is self.inner or _stage_shapes(network, examples) == _stage_shapes(self.inner, examples)
        return super().around(network, examples) if is_alike else network


def _stage_shapes(network: Defence, examples: Tensor) -> set[torch.Size]:
    shapes = set()

    def record(features: Tensor) -> Tensor:
        shapes.add(features.shape[-2:])
        return features

    with suppress(DiscoError):
        network.with_hook(examples[:1], record)
    return shapes


class CubeNoise(AddedNoise):
    """One of RBC's voters. `noise` is the radius of the cube around the image."""

    def forward(self, images: Tensor) -> Tensor:
        offsets = self._draws.uniform(images.shape, images.device).sub_(0.5)
        return self.inner.answers(images.add(offsets, alpha=2 * self.noise).clamp_(0, 1), 1)[0]


class RegionVote(NoiseSource):
    """RBC (Cao and Gong, ACSAC 2017): the commonest label of `votes` voters. Its scores are their shares."""

    name = "rbc"
    strengths = CubeNoise.strengths
    inner: CubeNoise

    def __init__(self, inner: CubeNoise, votes: int) -> None:
        super().__init__(inner)
        self.votes, self.noise, self.is_random, self.routing = votes, inner.noise, inner.is_random, inner.routing

    @classmethod
    def build(cls, materials: Materials) -> Defence:
        return materials.calibrated(cls(CubeNoise(materials.undefended), materials.votes))

    def forward(self, images: Tensor) -> Tensor:
        answers = self.inner.answers(images, self.votes)
        if not self.gives_scores:  # then the number of classes is unknown
            return answers.mode(0).values
        ballots = predicted(answers)[..., None] == torch.arange(answers.shape[-1], device=answers.device)
        # A class without votes gets half of one, so that its score is finite.
        return (ballots.sum(0).clamp_min(0.5) / self.votes).log()

    def with_strength(self, strength: float) -> Self:
        return type(self)(self.inner.with_strength(strength), self.votes)

    def around(self, network: Defence, examples: Tensor) -> Defence:
        return self.inner.around(network, examples)

    def identity(self, examples: Tensor) -> str:
        return digest(self.votes, self.inner.identity(examples))
