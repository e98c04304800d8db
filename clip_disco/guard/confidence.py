"""How far an answer's probability can be trusted, and how often its label changes between asks."""

import math

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from clip_disco.intervals import Estimate, accuracy_estimate

ASKS = 5
TEMPERATURES = (0.1, 10.0)
FEWEST_IMAGES = 50  # below which the probabilities stay as they are


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The one under which the top probability best predicts whether the label is right (after Guo et al., 2017)."""
    if len(labels) < FEWEST_IMAGES:
        return 1.0
    # Platt's soft targets: a few hundred right answers do not prove that the next one is certain.
    wanted = ((logits.argmax(1) == labels).double() * len(labels) + 1) / (len(labels) + 2)

    def loss(log_temperature: float) -> float:
        top = (logits.double() / math.exp(log_temperature)).softmax(1).amax(1).nan_to_num(0.5)
        return float(torch.nn.functional.binary_cross_entropy(top.clamp(1e-12, 1 - 1e-12), wanted))

    return math.exp(minimize_scalar(loss, bounds=tuple(map(math.log, TEMPERATURES)), method="bounded").x)


def label_changes(labels: Tensor) -> Estimate:
    """The share of the images whose [asks, B] labels are not all the same."""
    return accuracy_estimate((labels != labels[0]).any(0).double().cpu())
