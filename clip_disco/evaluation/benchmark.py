"""Run a plan: every attack against every defence, on the same images. Results come out as data, as they grow."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor
from tqdm import tqdm

from clip_disco.attacks.eight_bits import on_grid
from clip_disco.attacks.goal import Goal
from clip_disco.defences.base import Defence
from clip_disco.defences.disco import Disco
from clip_disco.defences.external import ExternalModel
from clip_disco.defences.noise import FeatureNoise
from clip_disco.errors import DiscoError
from clip_disco.evaluation.cache import Cache, work_digest
from clip_disco.evaluation.images import fingerprint, labels_of
from clip_disco.evaluation.jobs import Job
from clip_disco.evaluation.materials import build_defences
from clip_disco.evaluation.notes import run_notes
from clip_disco.evaluation.outlook import announce, draft_jobs
from clip_disco.evaluation.pace import Pace
from clip_disco.evaluation.plan import Plan
from clip_disco.evaluation.planning import Planner
from clip_disco.evaluation.results import NO_DEFENCE, RF, Results
from clip_disco.evaluation.runner import Runner
from clip_disco.evaluation.selection import Selection, select_reliable
from clip_disco.evaluation.study import Request, Study, open_study
from clip_disco.evaluation.targets import random_targets, target_class, targeted_goal
from clip_disco.evaluation.worst_case import with_worst_cases
from clip_disco.hardware import full_fp32
from clip_disco.loading import saved_digest
from clip_disco.seeds import derive_seed, seeded
from clip_disco.terminal import progress_bar

log = logging.getLogger(__name__)

USUAL_IMAGES = 32
SCAN_BATCH = 64


@torch.no_grad()
def run_plan(
    request: Request,
    plan: Plan,
    folder: Path,
    processes: PartialState,
    device: torch.device,
    on_results: Callable[[Results], object] = lambda results: None,
) -> Results | None:
    """The main process gets the results, and passes them to `on_results` after each job."""
    with full_fp32(device):
        with processes.local_main_process_first():
            study = open_study(request, _with_shared_requests(plan, processes.num_processes), device)
        cache, pace = Cache(folder, processes), Pace(study.examples[0], processes.num_processes)
        # A set's suite first calibrates and trains, for longer than anybody should wait without a word.
        has_outlook = study.disco and not (plan.attacks or study.models or request.defences)
        wanted, is_announced = _outlook(study, plan, pace, cache) if has_outlook else (plan.images, False)
        defences, notes = build_defences(study, plan, request.defences, cache)
        if any(getattr(defence.network, "takes_8_bits", False) for defence in defences.values()):
            plan = plan.model_copy(update={"quantize": True})
        planner = Planner(study, plan, cache)
        jobs = planner.jobs(defences)
        key = (list(map(planner.identity, defences.values())), fingerprint(study.images), plan.seed, plan.draws)
        wanted = wanted or (USUAL_IMAGES if plan.attacks else _suite_size(jobs, plan, pace, cache, key))
        chosen = _choose_images(study, defences, plan, wanted, cache, key)
        ((images, labels),) = study.images.at([np.array(chosen.positions)])
        images, goal = on_grid(images) if plan.quantize else images, _goal(study, plan, labels, jobs)
        clean = {"images": images, "labels": labels} | ({"targets": goal.classes} if goal.is_targeted else {})
        clean_name = f"clean_{work_digest(*clean.values())}"
        cache.save_tensors(clean_name, clean)

        results = Results(
            set=study.title,
            plan=plan.as_json([job.settings.attack for job in jobs]),
            complete=False,
            image_positions=chosen.positions,
            image_classes=[study.classes[label] if study.classes else str(label) for label in labels.tolist()],
            images_dropped=chosen.dropped,
            clean_file=cache.path(clean_name).relative_to(folder).as_posix(),
            set_digests={os.path.relpath(path.resolve(), folder.resolve()): saved_digest(path) for path in study.sets},
            notes=[*run_notes(plan, chosen, wanted, jobs), *planner.notes, *notes, *study.notes],
            rows=[],
            **_roles(study, defences),
        )
        runner = Runner(jobs, plan, planner, cache, chosen, images, goal)
        counts = [(job, runner.waiting(job)) for job in jobs]
        if not is_announced:
            seconds = sum(pace.seconds_per_image(job) * count for job, count in counts if count)
            estimate = tqdm.format_interval(seconds)
            log.info("This takes up to about %s, and less as images break. A rerun resumes it.", estimate)

        order, total = runner.order(results.headline), sum(job.steps * count for job, count in counts)
        with progress_bar("attacking", total, "query", processes.is_main_process) as bar:
            for place in order:
                runner.run(place, bar)
                update = {"rows": runner.rows(), "requests": _requests(defences), "complete": place == order[-1]}
                if processes.is_main_process:
                    on_results(results := with_worst_cases(results.model_copy(update=update)))
        return results if processes.is_main_process else None


def _with_shared_requests(plan: Plan, processes: int) -> Plan:
    limit = plan.model.max_requests
    return plan.model_copy(
        update={"model": plan.model.model_copy(update={"max_requests": limit and limit // processes})}
    )


def _outlook(study: Study, plan: Plan, pace: Pace, cache: Cache) -> tuple[int, bool]:
    """The number of images, and whether the time was announced. A run that resumes has less to do, and tells later."""
    assert study.disco
    jobs, key = draft_jobs(study, plan, cache), (study.disco.identity(study.examples[0]), plan.seed, plan.draws)
    images, is_new = plan.images or _suite_size(jobs, plan, pace, cache, key), []
    cache.remembered("outlook", (*key, _runs(jobs), images), lambda: is_new.append(True))
    if is_new:
        announce(study, plan, jobs, pace, images)
    return images, bool(is_new)


def _suite_size(jobs: list[Job], plan: Plan, pace: Pace, cache: Cache, key: tuple) -> int:
    """Remembered, as another timing would choose other images, and a rerun could not resume."""
    key = (*key, _runs(jobs), plan.minutes, plan.trials, plan.takes_shortcuts)
    return cache.remembered("size", key, lambda: pace.affordable_images(jobs, plan))


def _runs(jobs: list[Job]) -> list[tuple]:
    running = [(job.row, job.settings) for job in jobs if not job.skip_reason]
    return [(row, run.attack.title(), run.strategy, run.budget, run.epsilon) for row, run in running]


def _choose_images(
    study: Study, defences: Mapping[str, Defence], plan: Plan, wanted: int, cache: Cache, key: tuple
) -> Selection:
    source, target = study.images, target_class(plan.target, study.classes)
    counts = [
        defence.network.class_count for defence in defences.values() if isinstance(defence.network, ExternalModel)
    ]
    if (highest := max(labels_of(source).max(), target or 0)) >= min(
        [*filter(None, counts), len(study.classes) or np.inf]
    ):
        raise DiscoError(f"The labels and the target run up to {highest}, past the classes that the models have")

    def select() -> dict:
        seed = derive_seed(plan.seed, "selection")
        judges = {name: defence.variant(seed) for name, defence in defences.items()}
        batches = source.at(source.in_order(min(SCAN_BATCH, max(plan.clean_images, 2 * wanted))))
        with seeded(seed):
            found = select_reliable(judges, batches, wanted, plan.clean_images, plan.draws, target)
        positions = source.readable()[found.positions].tolist()
        return vars(replace(found, positions=positions, unreadable=list(source.unreadable.values())))

    chosen = Selection(**cache.remembered("images", (*key, wanted, plan.clean_images, target), select))
    log.info(
        "Attacking %d %s images; %d unreliable ones were dropped",
        len(chosen.positions),
        plan.data.split,
        chosen.dropped,
    )
    return chosen


def _goal(study: Study, plan: Plan, labels: Tensor, jobs: list[Job]) -> Goal:
    if plan.target is None:
        return Goal(labels)
    target = target_class(plan.target, study.classes)
    targets = random_targets(labels, study.images, plan.seed) if target is None else torch.full_like(labels, target)
    needs_starts = any(job.settings.attack.sees == "labels" and not job.skip_reason for job in jobs)
    return targeted_goal(targets, study.images, needs_starts)


def _roles(study: Study, defences: Mapping[str, Defence]) -> dict:
    """Which rows the verdict is about, and which it compares them with."""
    found = {
        NO_DEFENCE: [row for row, defence in defences.items() if defence is study.undefended],
        RF: [row for row, defence in defences.items() if isinstance(defence, FeatureNoise)],
    }
    # The first of several models may have a defence of its own, so it is called by its name.
    is_one_of_several = len(study.models) > 1 and study.undefended in study.models.values()
    baselines = {
        rows[0] if role == NO_DEFENCE and is_one_of_several else role: rows[0] for role, rows in found.items() if rows
    }
    plain = [row for row, defence in defences.items() if isinstance(defence, Disco) and not defence.is_random]
    headline = [row for row in defences if row not in (*baselines.values(), *plain) or len(study.models) > 1]
    return {"baselines": baselines, "headline": headline or list(defences)}


def _requests(defences: Mapping[str, Defence]) -> dict[str, int]:
    """The images that each of other people's models has been sent, under the first row that holds it."""
    rows = {defence.network: row for row, defence in reversed(list(defences.items()))}
    external = [(row, model) for model, row in reversed(rows.items()) if isinstance(model, ExternalModel)]
    return {row: sum(gather_object([model.counter.images])) for row, model in external}
