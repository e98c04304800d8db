"""A model under attack: how it is queried, and how an image is scored against it (equation 12)."""

from abc import ABC, abstractmethod
from typing import Literal

import torch
from torch import Tensor

from clip_disco.answers import is_correct, margin
from clip_disco.attacks.oracle import Model
from clip_disco.config.recipe import Precision
from clip_disco.defences.disco import Disco
from clip_disco.errors import DiscoError
from clip_disco.routing import SubsetRouter

Output = Literal["logits", "probabilities"]

# Rounding may add at most this share to the variance that routing gives an answer's margin.
ROUNDING_SHARE = 0.05
NOISE_IMAGES = 16
NOISE_DRAWS = 200
# Equal answers this often mean a deterministic model: one coin toss an answer would pass once in 500 million.
REPEATS_TO_SHOW_RANDOMNESS = 30
DRAWS_IF_DETERMINISTIC = 5  # more than one, to catch a model that is random only near its boundary


class Victim(ABC):
    query: Model
    is_random: bool

    @abstractmethod
    def accuracy(self, images: Tensor, labels: Tensor) -> Tensor:
        """[B] chance, on the CPU, that a fresh answer is right."""


class SetVictim(Victim):
    """A trained set, scored in fp32 from its particles' logits."""

    query: Disco

    def __init__(self, model: Disco, draws: int, scoring_seed: int) -> None:
        self.model = self.query = model
        self.is_random, self.draws = model.router.subsets > 1, draws
        self.scorer: SubsetRouter = model.router.reseeded(scoring_seed)

    def accuracy(self, images: Tensor, labels: Tensor) -> Tensor:
        check_labels(labels, len(self.model.classes))
        return self.accuracy_from(self.model.particle_logits(images, "fp32"), labels)

    def accuracy_from(self, particle_logits: Tensor, labels: Tensor) -> Tensor:
        return self.scorer.expected_accuracy(particle_logits, labels, self.draws)

    def choose_precision(self, wanted: Precision, images: Tensor, labels: Tensor) -> Precision:
        """Query in bf16 only where routing drowns its rounding, which would otherwise pass for a defence."""
        fast = wanted == "bf16" and self.is_random and self._routing_drowns_rounding(images, labels)
        self.query = Disco(self.model.particles, self.model.router, "bf16" if fast else "fp32")
        return self.query.precision

    def restart(self, seed: int) -> None:
        """Answer the next queries with the draws of `seed`."""
        self.query.router = self.query.router.reseeded(seed)

    def _routing_drowns_rounding(self, images: Tensor, labels: Tensor) -> bool:
        images, labels = images[:NOISE_IMAGES], labels[:NOISE_IMAGES].cpu()
        check_labels(labels, len(self.model.classes))
        members = self.scorer.draw(NOISE_DRAWS)
        exact, rounded = (
            margin(self.model.particle_logits(images, precision).cpu()[members].mean(0), labels)
            for precision in ("fp32", "bf16")
        )
        return bool((rounded - exact).square().mean() <= ROUNDING_SHARE * exact.var(0).mean())


class CallableVictim(Victim):
    """Any function from images to scores, scored by asking it again."""

    def __init__(self, model: Model, output: Output, draws: int, examples: Tensor, is_random: bool | None) -> None:
        self.model, self.draws, self.query = model, draws, self._logits
        first = self._scores(examples.clone())
        # Differences of probabilities vanish where a model is sure, and would stall the attack.
        sums_to_one = (first >= 0).all() and ((first.sum(1) - 1).abs() < 1e-2).all()
        self.takes_log = output == "probabilities" or bool(sums_to_one)
        repeats = (self._scores(examples.clone()) for _ in range(REPEATS_TO_SHOW_RANDOMNESS - 1))
        if is_random is None:
            is_random = any(not torch.equal(first.nan_to_num(), again.nan_to_num()) for again in repeats)
        self.is_random = is_random

    def accuracy(self, images: Tensor, labels: Tensor) -> Tensor:
        draws = self.draws if self.is_random else min(self.draws, DRAWS_IF_DETERMINISTIC)
        right = torch.zeros(len(images), dtype=torch.float64)
        for _ in range(draws):
            scores = self._scores(images.clone())
            check_labels(labels, scores.shape[1])
            right += is_correct(scores, labels).cpu()
        return right / draws

    def _logits(self, images: Tensor) -> Tensor:
        scores = self._scores(images)
        return scores.clamp_min(0).log() if self.takes_log else scores

    def _scores(self, images: Tensor) -> Tensor:
        scores = torch.as_tensor(self.model(images), device=images.device)
        if scores.ndim != 2 or len(scores) != len(images) or scores.shape[1] < 2:
            raise DiscoError(
                f"The model should return [{len(images)}, classes] scores for two classes or more, "
                f"got {list(scores.shape)}"
            )
        return scores.to(torch.promote_types(scores.dtype, torch.float32), copy=True)


def check_labels(labels: Tensor, classes: int) -> None:
    if labels.min() < 0 or labels.max() >= classes:
        raise DiscoError(f"The model has {classes} classes, but labels run from {labels.min()} to {labels.max()}")
