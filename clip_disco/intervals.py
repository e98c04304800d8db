"""95% confidence intervals over images."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv
from torch import Tensor

RESAMPLES = 10_000
DECIMALS = 3  # equal differences share one weight, which bounds the work for any number of images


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
    """Gaffke's interval for the mean of `scores - others` on the same images.

    It is the Bayesian bootstrap with one more image, which is as bad as an image can be. On 0s and 1s that gives
    Clopper-Pearson. Student's interval and the plain bootstrap are too narrow when only a few images differ.
    """
    differences = (scores.double() - others.double()).cpu().numpy()
    values, counts = np.unique(differences.round(DECIMALS), return_counts=True)
    weights = np.random.default_rng(0).dirichlet([*counts, 1], RESAMPLES)
    seen, unseen = weights[:, :-1] @ values, weights[:, -1]
    mean = float(differences.mean())
    low, high = float(np.quantile(seen - unseen, 0.025)), float(np.quantile(seen + unseen, 0.975))
    return Estimate(mean, max(min(low, mean), -1.0), min(max(high, mean), 1.0))
