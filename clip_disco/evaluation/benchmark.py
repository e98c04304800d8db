"""The `attack` command: every run of a plan against every defence, on the same images."""

import logging
import math
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import set_seed
from torch import Tensor
from tqdm import tqdm

from clip_disco.config.plan import Plan
from clip_disco.config.recipe import Precision
from clip_disco.data.batches import Batches
from clip_disco.evaluation.harness import Contest, attack_batch, images_per_batch
from clip_disco.evaluation.jobs import Job, list_jobs
from clip_disco.evaluation.lineup import Lineup
from clip_disco.evaluation.notes import run_notes
from clip_disco.evaluation.pace import Pace, affordable_images
from clip_disco.evaluation.precision import query_precision
from clip_disco.evaluation.results import Results, Row
from clip_disco.evaluation.rows import described_row, with_outcomes
from clip_disco.evaluation.saved_work import SavedWork, digest
from clip_disco.evaluation.selection import Selection, select_reliable
from clip_disco.evaluation.subject import Names, open_subject
from clip_disco.hardware import full_fp32, join_processes, resolve_precision
from clip_disco.reports.report import Report
from clip_disco.seeds import derive_seed
from clip_disco.terminal import progress_bar

log = logging.getLogger(__name__)

USUAL_IMAGES = 32
LONGEST_WAIT = timedelta(days=30)  # of one process for another, whose images may hold out far longer
SCAN_BATCH = 64
USES = ("defence", "attack", "scoring")  # each has its own random stream


@torch.no_grad()
def run_plan(names: Names, plan: Plan) -> None:
    processes = PartialState(cpu=not torch.cuda.is_available(), timeout=LONGEST_WAIT)
    join_processes(processes)
    with full_fp32(processes.device):
        Benchmark(names, plan, processes).run()
    processes.destroy_process_group()


class Benchmark:
    def __init__(self, names: Names, plan: Plan, processes: PartialState) -> None:
        self.names, self.plan, self.processes = names, plan, processes
        with processes.local_main_process_first():
            self.subject = open_subject(names, plan, processes.device)
        self.folder = Path(plan.output_dir).expanduser() if plan.output_dir else (names.set_dir or Path()) / "attack"
        self.work = SavedWork(self.folder, processes)
        self.subject.identity = self.work.agreed(lambda: self.subject.identity)
        self.lineup = Lineup(self.subject, self.work)
        self.defences = self.lineup.defences
        self.examples = self.subject.examples()
        jobs = list_jobs(plan, self.defences, self.subject.surrogate is not None, processes.device.type == "cuda")
        self.jobs = [job if job.obstacle else replace(job, precision=self._precision(job)) for job in jobs]
        self.pace = Pace(self.examples[0])

    def run(self) -> None:
        self._choose_images()
        # For each job and trial, the images that this process has still to attack.
        waiting = [self._waiting(job) for job in self.jobs]
        counts = [(job, sum(map(len, trials))) for job, trials in zip(self.jobs, waiting, strict=True)]
        seconds = sum(self._seconds_per_image(job) * count for job, count in counts if count)
        log.info(
            "This takes up to about %s, and less as images break. A rerun resumes it.", tqdm.format_interval(seconds)
        )

        report = Report(self.folder, self._empty_results()) if self.processes.is_main_process else None
        total = sum(max(1, job.settings.budget * job.settings.runs) * count for job, count in counts)
        with progress_bar("attacking", total, "query", self.processes.is_main_process) as bar:
            for job, trials in zip(self.jobs, waiting, strict=True):
                bar.set_description(f"{job.defence}, {job.settings.attack}, {job.settings.strategy}", refresh=False)
                for trial, indices in enumerate(trials):
                    self._attack(job, trial, indices, bar)
                if report:
                    report.add(self._rows(job))
        if report:
            report.finish()

    def _precision(self, job: Job) -> Precision:
        settings, defence = job.settings, self.defences[job.defence]
        wanted = resolve_precision(self.plan.precision, self.subject.device)
        reading = (settings.repeats, settings.uses("denoise"), settings.uses("match"), settings.kind.sees == "nothing")
        key = (self._identity(job.defence), *self.examples, wanted, reading, settings.denoise)
        return self.work.remembered(
            "precision", key, lambda: query_precision(defence, settings, wanted, *self.examples)
        )

    def _choose_images(self) -> None:
        plan, subject = self.plan, self.subject
        batches = Batches(subject.images, subject.preprocess, subject.device)
        key = (list(map(self._identity, self.defences)), subject.images.fingerprint(), plan.seed, plan.draws)
        wanted = plan.images or (USUAL_IMAGES if plan.attacks else self._suite_size(key))

        def select() -> dict:
            seed = derive_seed(plan.seed, "selection")
            set_seed(seed % 2**32)
            judges = {name: defence.variant(seed) for name, defence in self.defences.items()}
            found = select_reliable(
                judges, batches.at(batches.in_order(SCAN_BATCH)), wanted, plan.clean_images, plan.draws
            )
            positions = batches.readable()[found.positions].tolist()
            return vars(replace(found, positions=positions, unreadable=list(batches.unreadable.values())))

        self.wanted = wanted
        self.chosen = Selection(**self.work.remembered("images", (*key, wanted, plan.clean_images), select))
        ((self.images, self.labels),) = batches.at([np.array(self.chosen.positions)])
        self.clean_name = f"clean_{digest(self.images, self.labels)}"
        self.work.save_tensors(self.clean_name, {"images": self.images, "labels": self.labels})
        log.info(
            "Attacking %d %s images; %d unreliable ones were dropped",
            len(self.labels),
            plan.data.split,
            self.chosen.dropped,
        )

    def _suite_size(self, key: tuple) -> int:
        """Remembered, as another timing would choose other images, and a rerun could not resume."""

        def size() -> int:
            seconds = sum(self._seconds_per_image(job) for job in self.jobs if not job.obstacle) * self.plan.trials
            return affordable_images(seconds / self.processes.num_processes, self.plan.minutes)

        return self.work.remembered("size", (*key, self.jobs, self.plan.minutes, self.plan.trials), size)

    def _seconds_per_image(self, job: Job) -> float:
        return self.pace.seconds_per_image(self._contest(job, 0, 0), job.defence, job.precision)

    def _waiting(self, job: Job) -> list[Tensor]:
        trials = () if job.obstacle else range(self.plan.trials)
        missing = (self.work.missing(self._files(job, trial), len(self.labels)) for trial in trials)
        shares = (torch.tensor(images).long().tensor_split(self.processes.num_processes) for images in missing)
        return [share[self.processes.process_index] for share in shares]

    def _attack(self, job: Job, trial: int, indices: Tensor, bar: tqdm) -> None:
        files = self._files(job, trial)
        batches = math.ceil(len(indices) / images_per_batch(self.plan, self.images))
        for batch in indices.tensor_split(batches) if batches else ():
            # Seeded by its place alone, so that a row does not depend on the rows before it.
            defence, attack, scoring = (derive_seed(self.plan.seed, use, trial, int(batch[0])) for use in USES)
            set_seed(defence % 2**32)  # for an outside model's own randomness
            contest = self._contest(job, defence, scoring)
            outcomes = attack_batch(contest, self.images[batch], self.labels[batch], attack, bar.update)
            for name, outcome in zip(files, outcomes, strict=True):
                self.work.save_batch(name, batch, outcome)
            bar.update(0 if job.settings.budget else len(batch))
        self.work.join(files, len(self.labels))

    def _contest(self, job: Job, defence_seed: int, scoring_seed: int) -> Contest:
        defence = self.defences[job.defence]
        victim, judge = defence.variant(defence_seed, job.precision), defence.variant(scoring_seed)
        return Contest(victim, judge, job.settings, self.subject.surrogate, self._marks(job))

    def _marks(self, job: Job) -> list[int]:
        """The last few of 1, 3, 10, 30, ... below the budget."""
        budget = job.settings.budget
        marks = [mark for power in range(len(str(budget))) for mark in (10**power, 3 * 10**power) if mark < budget]
        return marks[max(0, len(marks) - self.plan.curve_points) :]

    def _identity(self, name: str) -> tuple:
        return self.subject.identity, name, self.defences[name].settings()

    def _files(self, job: Job, trial: int) -> list[str]:
        """The name of each radius's outcome."""
        settings = job.settings
        decisive = settings.model_dump(exclude={"batch_size", "epsilon"})
        key = digest(self._identity(job.defence), self.clean_name, decisive, job.precision, self._marks(job), trial)
        prefix = f"{job.defence}_{settings.attack}_{settings.strategy}"
        return [f"{prefix}_{radius:.4g}_{digest(key, radius)}" for radius in settings.epsilon]

    def _rows(self, job: Job) -> list[Row]:
        defence = self.defences[job.defence]
        rows = [described_row(job, radius, defence, self.chosen) for radius in job.settings.epsilon]
        if job.obstacle:
            return rows
        scoring = "exact" if defence.is_exact or not defence.is_random else f"{self.plan.draws} draws"
        trials = zip(*(map(self.work.path, self._files(job, trial)) for trial in range(self.plan.trials)), strict=True)
        return [
            with_outcomes(row, self.folder, paths, self._marks(job), scoring=scoring, query_precision=job.precision)
            for row, paths in zip(rows, trials, strict=True)
        ]

    def _empty_results(self) -> Results:
        notes = run_notes(self.plan, self.chosen, self.wanted, self.jobs, self.defences)
        return Results(
            set=str(self.names.set_dir or self.names.model),
            plan=self.plan.model_dump(mode="json"),
            image_positions=self.chosen.positions,
            image_classes=[self.subject.classes[label] for label in self.labels.tolist()],
            images_dropped=self.chosen.dropped,
            clean_file=self.work.path(self.clean_name).relative_to(self.folder).as_posix(),
            notes=[*notes, *self.lineup.notes, *self.subject.notes],
            rows=[],
        )
