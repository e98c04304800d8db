"""Run a plan's jobs on its chosen images, and save each batch, so that a rerun resumes."""

import re
from collections.abc import Iterator, Sequence
from functools import cache

import torch
from torch import Tensor
from tqdm import tqdm

from clip_disco.attacks.goal import Goal
from clip_disco.defences.guarded import Guarded
from clip_disco.evaluation.cache import Cache, work_digest
from clip_disco.evaluation.jobs import Job
from clip_disco.evaluation.plan import Plan
from clip_disco.evaluation.planning import Planner
from clip_disco.evaluation.results import Row
from clip_disco.evaluation.rows import described_row, with_outcomes
from clip_disco.evaluation.selection import Selection
from clip_disco.evaluation.shortcuts import Left, Standing, covers, has_pilot, leads, lowest_margins
from clip_disco.files import read_tensors


class Runner:
    """Every process must make the same calls."""

    def __init__(
        self,
        jobs: Sequence[Job],
        plan: Plan,
        planner: Planner,
        saved: Cache,
        chosen: Selection,
        images: Tensor,
        goal: Goal,
    ) -> None:
        self._jobs, self._plan, self._planner, self._cache = jobs, plan, planner, saved
        self._chosen, self._images, self._goal = chosen, images, goal
        self._everyone, self._clean = torch.arange(len(images)), work_digest(images, goal.classes, goal.is_targeted)
        self._rows: dict[int, list[Row]] = {}  # of the finished jobs, by their places
        self._margins = cache(self._saved_margins)

    def order(self, headline: Sequence[str]) -> list[int]:
        """The jobs' places. With shortcuts, those that decide the verdict go first."""
        jobs = self._jobs
        ranks = [(not leads(job, jobs), job.row not in headline) if self._plan.takes_shortcuts else () for job in jobs]
        return sorted(range(len(jobs)), key=ranks.__getitem__)

    def rows(self) -> list[Row]:
        return [row for place in sorted(self._rows) for row in self._rows[place]]

    def waiting(self, job: Job) -> int:
        """At most so many attacks on an image are left for this process."""
        files = self._files(self._twin(job), self._earlier_keys(job))
        return sum(len(self._cache.own_missing(names, self._everyone)) for names in files)

    def run(self, place: int, bar: tqdm) -> None:
        job = self._jobs[place]
        twin, end = self._twin(job), bar.n + job.steps * self.waiting(job)
        files = self._files(twin, self._earlier_keys(job))
        bar.set_description(f"{job.row}, {job.settings.attack.title()}, {job.settings.strategy}", refresh=False)
        for trial, names in enumerate(files):
            attacked = []
            for group in () if self._cache.is_joined(names) else self._groups(job, names):
                missing = self._cache.own_missing(names, group)
                for batch, outcomes in twin.run(self._images, self._goal, missing, trial, bar.update):
                    self._cache.save_batch(names, batch, outcomes)
                    bar.update(0 if job.settings.budget else len(batch))
                self._cache.processes.wait_for_everyone()
                attacked += group.tolist()
            self._cache.join(names, attacked, job.untouched(self._images))
        bar.update(max(0, end - bar.n))
        self._rows[place] = self._cache.agreed(lambda: self._described(job, files))

    def _twin(self, job: Job) -> Job:
        """An attack that sends no query never meets the guard, so its result on the same model serves."""
        if self._plan.takes_shortcuts and isinstance(job.defence, Guarded) and not job.settings.budget:
            for other in self._jobs:
                if other.defence is job.defence.inner and other.settings == job.settings:
                    return other
        return job

    def _earlier(self, job: Job) -> list[int]:
        """The places of the jobs that run before it, and whose results may spare it images."""
        if not self._plan.takes_shortcuts or job.skip_reason or leads(job, self._jobs):
            return []
        own = next(place for place, other in enumerate(self._jobs) if other is job)
        others = [(place, other) for place, other in enumerate(self._jobs) if covers(other, job)]
        return [place for place, other in others if place < own or leads(other, self._jobs)]

    def _earlier_keys(self, job: Job) -> list:
        earlier = (self._twin(self._jobs[place]) for place in self._earlier(job))
        return [(self._planner.key(other), other.settings.epsilon) for other in earlier]

    def _groups(self, job: Job, names: list[str]) -> Iterator[Tensor]:
        if not (earlier := self._earlier(job)):
            return iter([self._everyone])
        by_file = {row.files[0]: place for place in earlier for row in self._rows[place]}
        is_piloted = has_pilot(job, self._images)
        margins = (lambda row: self._margins(by_file[row.files[0]], row.files[0])) if is_piloted else None

        def left(group: Tensor) -> Left:
            found = [self._cache.unjoined(name, job.untouched(self._images))[0] for name in names]
            margins = [self._lowest_margins(job, outcome["adversarial"], group) for outcome in found]
            return torch.stack([outcome["scores"][group] for outcome in found]), torch.stack(margins)

        rows = [row for place in earlier for row in self._rows[place]]
        standing = self._cache.agreed(lambda: Standing.of(job.settings.epsilon, rows, margins))
        return standing.groups(lambda group: self._cache.agreed(lambda: left(group)))

    def _saved_margins(self, place: int, file: str) -> Tensor:
        """Infinite where the image was spared."""
        saved = read_tensors(self._cache.folder / file, "adversarial", "scores")
        margins, attacked = torch.full((len(self._images),), torch.inf), (~saved["scores"].isnan()).nonzero().flatten()
        margins[attacked] = self._lowest_margins(self._jobs[place], saved["adversarial"], attacked)
        return margins

    def _lowest_margins(self, job: Job, adversarial: Tensor, indices: Tensor) -> Tensor:
        return lowest_margins(job, adversarial[indices].to(self._images.device), self._goal.of(indices))

    def _files(self, job: Job, earlier: list) -> list[list[str]]:
        """For each trial, the name of each radius's outcome."""
        settings, key = job.settings, (self._planner.key(job), self._clean, earlier)
        prefix = re.sub(r"[^\w.+-]", "-", f"{job.row:.40}_{settings.attack.title():.40}_{settings.strategy}")
        # One run of a label attack serves all its radii, and its search depends on them. So does a pilot.
        radii = settings.epsilon if settings.attack.sees == "labels" or earlier else None
        return [
            [f"{prefix}_{radius:.4g}_{work_digest(*key, trial, radius, radii)}" for radius in settings.epsilon]
            for trial in range(0 if job.skip_reason else self._plan.trials)
        ]

    def _described(self, job: Job, files: list[list[str]]) -> list[Row]:
        rows = [described_row(job, radius, self._chosen) for radius in job.settings.epsilon]
        if job.skip_reason:
            return rows
        trials = zip(*(map(self._cache.path, names) for names in files), strict=True)
        return [with_outcomes(row, job, self._cache.folder, paths) for row, paths in zip(rows, trials, strict=True)]
