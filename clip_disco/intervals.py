"""95% confidence intervals over images."""

from dataclasses import dataclass

from scipy.special import betaincinv, stdtrit
from torch import Tensor


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:.2%} ({100 * self.low:.1f} to {100 * self.high:.1f})"


def accuracy_estimate(scores: Tensor) -> Estimate:
    """Clopper-Pearson, for one score in [0, 1] for each image. Fractions vary less than 0s and 1s would."""
    right, wrong = float(scores.double().sum()), float((1 - scores.double()).sum())
    low = float(betaincinv(right, wrong + 1, 0.025)) if right > 0 else 0.0
    high = float(betaincinv(right + 1, wrong, 0.975)) if wrong > 0 else 1.0
    return Estimate(right / len(scores), low, high)


def paired_difference(scores: Tensor, others: Tensor) -> Estimate:
    """Student's interval for the mean of `scores - others` on the same images."""
    differences = scores.double() - others.double()
    mean, count = float(differences.mean()), len(differences)
    if (differences == differences[0]).all():
        half_width = 1 - 0.025 ** (1 / count)  # no spread was seen: the share of images that could still differ
    else:
        half_width = float(stdtrit(count - 1, 0.975) * differences.std() / count**0.5)
    return Estimate(mean, max(mean - half_width, -1.0), min(mean + half_width, 1.0))
