"""Turn a plan and its defences into jobs: each with its attack, its surrogate, its precision and its cache key."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from clip_disco.attacks.base import SurrogateKind
from clip_disco.attacks.settings import AttackSettings
from clip_disco.config.recipe import Precision
from clip_disco.defences.base import Defence
from clip_disco.defences.disco import Disco
from clip_disco.evaluation.attackers_copy import attackers_images, copy_note, train_copy
from clip_disco.evaluation.cache import Cache
from clip_disco.evaluation.jobs import Job, skip_reason
from clip_disco.evaluation.plan import Plan
from clip_disco.evaluation.precision import query_precision
from clip_disco.evaluation.study import Study
from clip_disco.evaluation.suite import has_coarse_scores, runs_for
from clip_disco.evaluation.surrogates import Imitation, imitate
from clip_disco.fingerprints import code_digest
from clip_disco.hardware import resolve_precision
from clip_disco.loading import load


class Planner:
    """A draft's jobs are for timing: the set stands in for its copy, and the precision is a guess."""

    def __init__(self, study: Study, plan: Plan, saved: Cache, is_draft: bool = False) -> None:
        self._study, self._plan, self._cache, self._is_draft = study, plan, saved, is_draft
        self.notes: list[str] = []
        self.identity, self._imitation = cache(self._identity), cache(self._imitate)
        self._copy = cache(self._train_copy)

    def jobs(self, defences: Mapping[str, Defence]) -> list[Job]:
        plan, study, jobs = self._plan, self._study, []
        for row, defence in defences.items():
            is_coarse = has_coarse_scores(defence, *study.examples)
            runs = runs_for(plan, defence, is_coarse, study.device.type == "cuda")
            own = [self._job(row, defence, settings) for settings in runs]
            if not plan.attacks:  # one n/a row is enough to show that the suite measured no transfer
                transfers = any(job.imitation and job.settings.surrogate != "victim" for job in own)
                shown = [job for job in own if job.settings.attack.surrogate == "given"][: not transfers]
                if isinstance(
                    defence.network, Disco
                ):  # the strongest transfer attack on a set is never left out silently
                    shown += [job for job in own if job.settings.attack.surrogate == "copy"]
                own = [job for job in own if not job.skip_reason or job in shown]
            if is_coarse:
                sees = any(job.settings.attack.sees == "labels" for job in own)
                remedy = "so label attacks ran too" if sees else "so its figures are far too high: add evolution-labels"
                self.notes.append(f"The scores of {row} barely move, which blinds attacks on scores, {remedy}.")
            jobs += own
        return jobs

    def key(self, job: Job) -> tuple:
        """What a job's outcomes depend on, besides its images, radius and trial."""
        surrogate = job.imitation and self.identity(job.imitation.network)
        attack = job.settings.decisive(), code_digest(job.settings.attack)
        return self.identity(job.defence), surrogate, attack, job.precision, job.marks

    def _identity(self, defence: Defence) -> str:
        return self._cache.agreed(lambda: defence.identity(self._study.examples[0]))

    def _job(self, row: str, defence: Defence, settings: AttackSettings) -> Job:
        is_targeted = self._plan.target is not None
        if reason := skip_reason(settings, defence, True, is_targeted):
            return Job(row, defence, settings, skip_reason=reason)
        imitation = self._imitation(defence, settings.surrogate) if settings.surrogate else None
        job = Job(row, defence, settings, imitation, skip_reason(settings, defence, bool(imitation), is_targeted))
        return job if job.skip_reason else replace(job, precision=self._precision(job), marks=self._marks(settings))

    def _imitate(self, defence: Defence, kind: SurrogateKind) -> Imitation | None:
        own = defence.network
        if kind == "copy":
            network = self._copy(own.folder) if isinstance(own, Disco) and own.folder else None
        else:
            network = self._study.surrogate
        return imitate(defence, kind, network, self._study.examples[0])

    def _train_copy(self, set_dir: Path) -> Defence | None:
        """Each set has its own, as another recipe's would transfer less."""
        plan = self._plan
        if not (images := attackers_images(set_dir, plan)):
            return None
        if self._is_draft:
            return self._study.disco
        self.notes.append(copy_note(set_dir, images, plan))
        folder = train_copy(set_dir, images, plan, self._cache.folder)
        self._cache.processes.wait_for_everyone()
        return load(folder, device=self._study.device, pretrained=plan.pretrained)

    def _precision(self, job: Job) -> Precision:
        settings, examples = job.settings, self._study.examples
        wanted = resolve_precision(self._plan.precision, self._study.device)
        if self._is_draft:
            return wanted if job.defence.has_bf16 and job.defence.is_random else "fp32"
        reading = (
            settings.repeats,
            settings.uses("denoise"),
            settings.uses("match"),
            settings.attack.sees == "nothing",
        )
        key = (self.identity(job.defence), *examples, wanted, reading, settings.denoise)
        return self._cache.remembered(
            "precision", key, lambda: query_precision(job.defence, settings, wanted, *examples)
        )

    def _marks(self, settings: AttackSettings) -> list[int]:
        """The last few of 1, 3, 10, 30, ... below the budget."""
        budget = settings.budget
        marks = [mark for power in range(len(str(budget))) for mark in (10**power, 3 * 10**power) if mark < budget]
        return marks[max(0, len(marks) - self._plan.curve_points) :]
