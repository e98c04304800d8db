"""Find how much noise a model can take for a stated drop in clean accuracy."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from clip_disco.answers import in_groups, is_correct, margin

ANSWERS = 2000  # behind each trial level, where the images are fewer
MOST_DRAWS = 100
FEWEST_IMAGES = 100  # below which the measured cost says little about the true one
PRECISION = 1.1  # the search ends when levels this close lie on either side of the target


@dataclass(frozen=True)
class Calibrated:
    level: float
    drop: float  # as measured at that level


def draws_for(images: int, answers: int = ANSWERS) -> int:
    """How many answers to take for each image, to tell a drop of one point."""
    return min(math.ceil(answers / images), MOST_DRAWS)


def drawn_margins(answers: Callable[[int], Tensor], labels: Tensor, draws: int) -> Tensor:
    """[draws, B] on the CPU. `answers(n)` gives n for each image. A bare label or a NaN has an infinite margin."""

    def margins(group: Tensor) -> Tensor:
        sure = torch.where(is_correct(group, labels), torch.inf, -torch.inf)
        return margin(group, labels).where(~group.isnan().any(-1), sure) if group.is_floating_point() else sure

    return torch.cat([margins(group) for group in in_groups(answers, draws)]).cpu().double()


def accuracy_drop(clean: Tensor, noisy: Tensor) -> float:
    """From margins, with the step at zero smoothed by a kernel of Silverman's width.

    On 500 images, a plain count swings by half a point with the few that happen to lie on the boundary. That is
    enough to turn a defence's noise off, or to double it.
    """
    finite = clean[clean.isfinite()]
    deviation = float(finite.std()) if len(finite) > 1 else 0.0
    width = max(0.9 * deviation * clean.shape[-1] ** -0.2, 1e-9)
    return float(torch.special.ndtr(clean / width).mean() - torch.special.ndtr(noisy / width).mean())


def calibrate(
    drop_at: Callable[[float], float],
    target: float,
    start: float,
    least: float,
    most: float,
    precision: float = PRECISION,
) -> Calibrated:
    """The highest level found from `least` to `most` whose drop is within `target`, or else level 0.

    `drop_at` should use the same random draws at every level, so that it rises smoothly.
    """
    within, beyond = None, math.inf
    level, stride = start, 2
    while least <= level <= most:
        if (drop := drop_at(level)) <= target:
            within = Calibrated(level, drop)
        else:
            beyond = level
        if not within:
            level /= stride
        elif beyond <= precision * within.level or within.level == most:
            break
        else:
            level = min(stride * level, most) if beyond == math.inf else math.sqrt(within.level * beyond)
        stride = 4
    return within or Calibrated(0.0, drop_at(0.0))
