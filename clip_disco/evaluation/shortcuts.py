"""Which images a later attack of the standard suite must still meet. docs/plans.md explains the rules."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from scipy.special import stdtrit
from torch import Tensor

from clip_disco.attacks.goal import Goal
from clip_disco.defences.guarded import Guarded
from clip_disco.evaluation.jobs import Job
from clip_disco.evaluation.results import LOST, Row
from clip_disco.seeds import derive_seed, seeded

PILOT_IMAGES, GROWTH = 4, 0.5
CONFIDENCE = 0.995  # that an attack gains less on the next image than its reach
MARGIN_DRAWS = 8
SMALLEST_IMAGE = 2**11  # values, from which a step costs a CPU less for fewer images

# For each radius, the [images] scores and lowest margins that an attack leaves.
Left = tuple[Tensor, Tensor]


def covers(earlier: Job, job: Job) -> bool:
    """Whether every figure that counts `job` also counts `earlier`, so that an image lost to it is lost for both."""
    own, other = job.settings, earlier.settings
    if earlier.skip_reason or (earlier.row, other.attack.norm) != (job.row, own.attack.norm):
        return False
    if not own.budget:
        return not other.budget and other.surrogate == own.surrogate
    return other.surrogate != "victim" if own.surrogate else not other.surrogate


def leads(job: Job, jobs: Sequence[Job]) -> bool:
    """The first attack behind each figure meets every image."""
    earlier = jobs[: next(place for place, other in enumerate(jobs) if other is job)]
    radii = {radius for other in earlier if covers(other, job) for radius in other.settings.epsilon}
    return not radii.issuperset(job.settings.epsilon)


def pilots_pay(images: Tensor) -> bool:
    """Each group takes all of an attack's steps again, which is a loss where a few images cost as much as a batch."""
    return images.device.type == "cpu" and images[0].numel() >= SMALLEST_IMAGE


def has_pilot(job: Job, images: Tensor) -> bool:
    """Only where margins show how near an attack came. Labels do not, and behind a guard one lucky answer decides."""
    attack, defence = job.settings.attack, job.defence
    is_lucky = isinstance(defence, Guarded) and job.settings.budget
    is_blind = defence.scores_may_mislead or attack.sees == "labels" or is_lucky
    return pilots_pay(images) and defence.gives_scores and not is_blind


def lowest_margins(job: Job, images: Tensor, goal: Goal) -> Tensor:
    """[B] on the CPU. Every image gets the same draws, so the results of two attacks differ by little else."""
    seed, margins = derive_seed(job.settings.seed, "margins"), []
    for index, image in zip(torch.arange(len(images))[:, None], images[:, None], strict=True):
        with seeded(seed):
            answers = job.defence.variant(seed).answers(image, MARGIN_DRAWS if job.defence.is_random else 1)
        margins.append(min(float(goal.of(index).margins(answer)) for answer in answers))
    return torch.tensor(margins)


@dataclass(frozen=True)
class Standing:
    """The worst that earlier attacks have done. Both are [radii, images]."""

    scores: Tensor
    margins: Tensor | None  # without them, only lost images are spared

    @classmethod
    def of(cls, radii: Sequence[float], rows: Sequence[Row], margins: Callable[[Row], Tensor] | None) -> Standing:
        def lowest(values: Callable[[Row], Tensor]) -> Tensor:
            within = ([values(row) for row in rows if row.epsilon <= radius] for radius in radii)
            return torch.stack([torch.stack(found).nan_to_num(torch.inf).amin(0) for found in within])

        return cls(lowest(lambda row: torch.tensor(row.scores_or(math.inf))), lowest(margins) if margins else None)

    def groups(self, left: Callable[[Tensor], Left]) -> Iterator[Tensor]:
        """The images to attack, group by group. `left` gives the results of a group that has been attacked."""
        is_open = self.scores > LOST
        waiting = is_open.any(0).nonzero().flatten()
        if self.margins is None:
            yield waiting
            return
        # An attack matters only if it beats the earlier ones, and also gets some answer wrong.
        needed = self.margins.clamp_min(0).where(is_open, torch.inf)
        waiting = waiting[self.margins.where(is_open, torch.inf).amin(0)[waiting].argsort(stable=True)]
        group, gains = waiting[:PILOT_IMAGES], torch.empty(len(is_open), 0)
        while len(group):
            yield group
            scores, margins = left(group)
            waiting = waiting[~torch.isin(waiting, group)]
            gains = torch.cat([gains, (self.margins[:, group] - margins).where(is_open[:, group], torch.nan)], 1)
            # An attack stops once it has won, so a win says only that it could have gone further.
            has_won = ((scores < 0.5) & (self.scores[:, group] >= 0.5)).any()
            reaches = torch.tensor([torch.inf if has_won else _reach(found[~found.isnan()]) for found in gains])
            group = waiting[(needed[:, waiting] < reaches[:, None]).any(0)][: math.ceil(GROWTH * gains.shape[1])]


def _reach(gains: Tensor) -> float:
    """The upper end of Student's prediction interval for one more gain."""
    if (count := len(gains)) < PILOT_IMAGES or not gains.isfinite().all():
        return math.inf
    return float(gains.mean() + stdtrit(count - 1, CONFIDENCE) * gains.std() * math.sqrt(1 + 1 / count))
