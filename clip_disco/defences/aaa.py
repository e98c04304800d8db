"""AAA (Chen et al., NeurIPS 2022): bend the scores so that a falling margin looks like a rising one."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from clip_disco.answers import margin
from clip_disco.defences.base import Defence, Materials
from clip_disco.errors import DiscoError
from clip_disco.fingerprints import digest

PERIOD, SINE_STRENGTH = 6.0, 0.7
STEPS, RATE, CONFIDENCE_WEIGHT = 100, 0.1, 5.0
LEAST_GAP = 1e-3
CALIBRATION_BINS = 15


class Aaa(Defence):
    name = "aaa"
    adaptive_strategies = ("reverse",)

    def __init__(self, inner: Defence, temperature: float = 1.0) -> None:
        super().__init__(inner)
        self.temperature, self.is_random, self.routing = temperature, inner.is_random, inner.routing

    @classmethod
    def build(cls, materials: Materials) -> Defence:
        model = materials.undefended
        if not model.gives_scores:
            raise DiscoError("defences: aaa bends scores, and this model gives only labels")

        def fit(batches: Iterable[tuple[Tensor, Tensor]]) -> float:
            judge = model.variant(0)
            logits, labels = zip(*((judge(images), labels) for images, labels in batches), strict=True)
            return fit_temperature(torch.cat(logits), torch.cat(labels))

        return cls(model, materials.fitted("AAA's temperature", fit, default=1.0))

    def forward(self, images: Tensor) -> Tensor:
        return self.answers(images, 1)[0]

    def answers(self, images: Tensor, repeats: int) -> Tensor:
        logits = self.inner.answers(images, repeats)
        return self.bend(logits.flatten(0, 1)).view(logits.shape)

    def accuracy(self, images: Tensor, labels: Tensor, draws: int) -> Tensor:
        return self.inner.accuracy(images, labels, draws)  # bending keeps the label

    def around(self, network: Defence, examples: Tensor) -> Defence:
        return self.inner.around(network, examples)

    def identity(self, examples: Tensor) -> str:
        return digest(self.title(), self.temperature, self.inner.identity(examples))

    def misleading(self, gaps: Tensor, centres: Tensor) -> Tensor:
        """The gaps to show, from the true ones and the centres of their periods."""
        return 2 * centres - gaps

    def bend(self, logits: Tensor) -> Tensor:
        """[B, classes] logits whose top two are the misleading gap apart, with a calibrated top probability."""
        winners = logits.argmax(1)
        gaps = margin(logits, winners)
        wanted_gaps = self.misleading(gaps, ((gaps / PERIOD).floor() + 0.5) * PERIOD)
        confidence = (logits / self.temperature).softmax(1).amax(1, keepdim=True)
        bent = logits.clone().requires_grad_()
        optimiser = torch.optim.Adam([bent], RATE, fused=True)
        for _ in range(STEPS):
            with torch.enable_grad():
                confidence_error = (bent.softmax(1).gather(1, winners[:, None]) - confidence).abs().sum()
                loss = (margin(bent, winners) - wanted_gaps).abs().sum() + CONFIDENCE_WEIGHT * confidence_error
                (bent.grad,) = torch.autograd.grad(loss, bent)
            optimiser.step()
        # Where the wanted gap is near zero, the optimiser's jitter could hand an attacker a wrong label.
        lift = (LEAST_GAP - margin(bent.detach(), winners)).clamp_min(0)
        return bent.detach().scatter_add(1, winners[:, None], lift[:, None])


class SineAaa(Aaa):
    name = "aaa-sine"

    def misleading(self, gaps: Tensor, centres: Tensor) -> Tensor:
        return gaps - SINE_STRENGTH * PERIOD * (2 * math.pi * (gaps - centres) / PERIOD).sin()


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The temperature, from 1/4 to 4, with the least expected calibration error."""
    right = (logits.argmax(1) == labels).float()

    def error(temperature: float) -> float:
        confidence = (logits.float() / temperature).softmax(1).amax(1).nan_to_num()
        return float((confidence * CALIBRATION_BINS).long().bincount(confidence - right).abs().sum())

    return min((2 ** (step / 16) for step in range(-32, 33)), key=error)
