"""AAA (Chen et al., NeurIPS 2022): bend the scores so that a falling margin looks like a rising one."""

import math

import torch
from torch import Tensor

from clip_disco.answers import margin
from clip_disco.config.recipe import Precision
from clip_disco.defences.base import Classifier, Defence

PERIOD, SINE_STRENGTH = 6.0, 0.7
STEPS, RATE, CONFIDENCE_WEIGHT = 100, 0.1, 5.0
LEAST_GAP = 1e-3
CALIBRATION_BINS = 15


class Aaa(Defence):
    def __init__(self, inner: Classifier, is_sine: bool, temperature: float) -> None:
        self.inner, self.is_sine, self.temperature = inner, is_sine, temperature
        self.is_random, self.router = inner.is_random, inner.router

    def answers(self, images: Tensor, repeats: int) -> Tensor:
        logits = self.inner.answers(images, repeats)
        return self.bend(logits.flatten(0, 1)).view(logits.shape)

    def variant(self, seed: int | None, precision: Precision = "fp32") -> "Aaa":
        return Aaa(self.inner.variant(seed, precision), self.is_sine, self.temperature)

    def settings(self) -> tuple:
        return self.is_sine, self.temperature

    def accuracy(self, images: Tensor, labels: Tensor, draws: int) -> Tensor:
        return self.inner.accuracy(images, labels, draws)  # bending keeps the label

    def bend(self, logits: Tensor) -> Tensor:
        """[B, classes] logits whose top two are the misleading gap apart, with a calibrated top probability."""
        winners = logits.argmax(1)
        gaps = margin(logits, winners)
        centres = ((gaps / PERIOD).floor() + 0.5) * PERIOD
        wave = SINE_STRENGTH * PERIOD * (2 * math.pi * (gaps - centres) / PERIOD).sin()
        wanted_gaps = gaps - wave if self.is_sine else 2 * centres - gaps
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


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The temperature, from 1/4 to 4, with the least expected calibration error."""
    right = (logits.argmax(1) == labels).float()

    def error(temperature: float) -> float:
        confidence = (logits.float() / temperature).softmax(1).amax(1).nan_to_num()
        return float((confidence * CALIBRATION_BINS).long().bincount(confidence - right).abs().sum())

    return min((2 ** (step / 16) for step in range(-32, 33)), key=error)
