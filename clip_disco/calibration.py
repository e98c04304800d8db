"""Find how much noise a model can take for a stated drop in clean accuracy."""

import math
from collections.abc import Callable
from dataclasses import dataclass

ANSWERS = 2000  # behind each trial level, where the images are fewer
MOST_DRAWS = 100
PRECISION = 1.1  # the search ends when levels this close lie on either side of the target


@dataclass(frozen=True)
class Calibrated:
    level: float
    drop: float  # as measured at that level


def draws_for(images: int) -> int:
    """How many answers to take for each image, to tell a drop of one point."""
    return min(math.ceil(ANSWERS / images), MOST_DRAWS)


def calibrate(drop_at: Callable[[float], float], target: float, start: float, least: float, most: float) -> Calibrated:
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
        elif beyond <= PRECISION * within.level or within.level == most:
            break
        else:
            level = min(stride * level, most) if beyond == math.inf else math.sqrt(within.level * beyond)
        stride = 4
    return within or Calibrated(0.0, drop_at(0.0))
