"""How long a plan will take on this machine, and how many images the standard suite can afford."""

import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from clip_disco.config.recipe import Precision
from clip_disco.evaluation.harness import CURVE_SHARE_OF_DRAWS
from clip_disco.evaluation.jobs import Job
from clip_disco.evaluation.plan import Plan
from clip_disco.evaluation.shortcuts import PILOT_IMAGES, has_pilot, leads
from clip_disco.hardware import resolve_precision

FEWEST_IMAGES, MOST_IMAGES = 8, 200
TIMED_VALUES = 2**16  # small images are timed in a batch like the attack's
PASSES_PER_GRADIENT = 2.5
USUAL_SHARE = 0.2  # of the images, which an attack meets after its pilot


class Pace:
    def __init__(self, examples: Tensor, processes: int = 1) -> None:
        self.examples = examples.repeat(max(1, TIMED_VALUES // examples.numel()), 1, 1, 1)
        self._processes = processes
        self._known: dict[object, float] = {}

    def seconds(self, jobs: Sequence[Job], plan: Plan, images: int) -> tuple[float, float]:
        """If no image breaks: with the usual shortcuts, and without any."""
        usual = most = 0.0
        for job in (job for job in jobs if not job.skip_reason):
            each = self.seconds_per_image(job) * plan.trials / self._processes
            is_cut = plan.takes_shortcuts and has_pilot(job, self.examples) and not leads(job, jobs)
            usual += each * (min(images, PILOT_IMAGES + USUAL_SHARE * images) if is_cut else images)
            most += each * images
        return usual, most

    def affordable_images(self, jobs: Sequence[Job], plan: Plan) -> int:
        """Only the number of images gives way: fewer queries would flatter the defence."""
        counts = range(FEWEST_IMAGES, MOST_IMAGES + 1)
        fitting = bisect_right(counts, 60 * plan.minutes, key=lambda images: self.seconds(jobs, plan, images)[0])
        return counts[max(0, fitting - 1)]

    def seconds_per_image(self, job: Job) -> float:
        """If the image holds out for the whole budget. Only the models' time counts."""
        setup = job.setup()
        settings, judge = setup.settings, setup.judge
        asking, scoring = (self.seconds_per_answer(job, precision) for precision in (job.precision, "fp32"))
        draws = settings.draws if judge.is_random and not judge.is_exact else 1
        scorings = len(settings.epsilon) * draws * (1 + CURVE_SHARE_OF_DRAWS * len(setup.marks))
        seconds = settings.runs * settings.budget * asking + scorings * scoring
        if surrogate := setup.surrogate:
            attacks = filter(None, (settings.attack, settings.start))
            gradients = sum(attack.gradients(settings.queries, surrogate.is_random) for attack in attacks)
            each = self._seconds((job.row, settings.surrogate), surrogate.defended)
            seconds += settings.runs * gradients * PASSES_PER_GRADIENT * each
        return seconds

    def seconds_per_answer(self, job: Job, precision: Precision) -> float:
        return self._seconds((job.row, precision), partial(job.defence.variant(0, precision).answers, repeats=1))

    def fastest(self, plan: Plan) -> Precision:
        return resolve_precision(plan.precision, self.examples.device)

    def _seconds(self, key: object, answer: Callable[[Tensor], Tensor]) -> float:
        for _ in range(0 if key in self._known else 2):  # the first call warms up
            start = time.perf_counter()
            with torch.no_grad():
                answer(self.examples).cpu()
            self._known[key] = (time.perf_counter() - start) / len(self.examples)
        return self._known[key]
