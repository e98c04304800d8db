"""How long a plan will take on this machine, and how many images the standard suite can afford."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from clip_disco.evaluation.harness import CURVE_SHARE_OF_DRAWS
from clip_disco.evaluation.jobs import Job

FEWEST_IMAGES, MOST_IMAGES = 8, 200
TIMED_VALUES = 2**16  # small images are timed in a batch like the attack's
PASSES_PER_GRADIENT = 2.5


class Pace:
    def __init__(self, examples: Tensor) -> None:
        self.examples = examples.repeat(max(1, TIMED_VALUES // examples.numel()), 1, 1, 1)
        self._known: dict[object, float] = {}

    def seconds_per_image(self, job: Job) -> float:
        """If the image holds out for the whole budget. Only the models' time counts."""
        setup = job.setup()
        settings, judge = setup.settings, setup.judge
        asking = self._seconds((job.row, job.precision), partial(setup.victim.answers, repeats=1))
        scoring = self._seconds((job.row, "fp32"), partial(judge.answers, repeats=1))
        draws = settings.draws if judge.is_random and not judge.is_exact else 1
        scorings = len(settings.epsilon) * draws * (1 + CURVE_SHARE_OF_DRAWS * len(setup.marks))
        seconds = settings.runs * settings.budget * asking + scorings * scoring
        if surrogate := setup.surrogate:
            attacks = filter(None, (settings.attack, settings.start))
            gradients = sum(attack.gradients(settings.queries, surrogate.is_random) for attack in attacks)
            each = self._seconds((job.row, settings.surrogate), surrogate.defended)
            seconds += settings.runs * gradients * PASSES_PER_GRADIENT * each
        return seconds

    def _seconds(self, key: object, answer: Callable[[Tensor], Tensor]) -> float:
        for _ in range(0 if key in self._known else 2):  # the first call warms up
            start = time.perf_counter()
            with torch.no_grad():
                answer(self.examples).cpu()
            self._known[key] = (time.perf_counter() - start) / len(self.examples)
        return self._known[key]


def affordable_images(seconds_per_image: float, minutes: float) -> int:
    """Only the number of images gives way: fewer queries would flatter the defence."""
    return int(min(max(60 * minutes / max(seconds_per_image, 1e-9), FEWEST_IMAGES), MOST_IMAGES))
