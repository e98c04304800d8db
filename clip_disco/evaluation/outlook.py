"""What the standard suite says before its long preparations: how long it will take, and a first figure."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from tqdm import tqdm

from clip_disco.attacks.goal import Goal
from clip_disco.calibration import draws_for
from clip_disco.defences.base import NoiseSource
from clip_disco.defences.disco import Disco
from clip_disco.evaluation.attackers_copy import attackers_images, copy_recipe
from clip_disco.evaluation.cache import Cache
from clip_disco.evaluation.jobs import Job
from clip_disco.evaluation.materials import build_defences
from clip_disco.evaluation.pace import PASSES_PER_GRADIENT, Pace
from clip_disco.evaluation.plan import Plan
from clip_disco.evaluation.planning import Planner
from clip_disco.evaluation.selection import CLEAN_DRAWS
from clip_disco.evaluation.study import Study
from clip_disco.intervals import accuracy_estimate

log = logging.getLogger(__name__)

NOISES, DRAFT_LEVEL = ("rnd", "rf", "rbc", "disco_rnd"), 0.01
TRIAL_LEVELS = 7  # that a calibration usually takes
LONG_SECONDS, LOOK_SECONDS, LOOK_DRAWS, FEWEST_QUERIES = 180, 60, 10, 100


def draft_jobs(study: Study, plan: Plan, cache: Cache) -> list[Job]:
    """They take as long as the real ones, but need no calibration and no copy."""
    levels = {name: DRAFT_LEVEL for name in NOISES if getattr(plan.noise, name) is None}
    draft = plan.model_copy(update={"noise": plan.noise.model_copy(update=levels)})
    return Planner(study, draft, cache, is_draft=True).jobs(build_defences(study, draft, {}, cache)[0])


def announce(study: Study, plan: Plan, jobs: Sequence[Job], pace: Pace, images: int) -> None:
    before = _preparation(study, plan, jobs, pace, images)
    usual, most = (before + seconds for seconds in pace.seconds(jobs, plan, images))
    log.info(
        "Attacking %d images takes about %s, of which %s is preparation. It takes less as images break%s. "
        "A rerun resumes it.",
        *(images, tqdm.format_interval(usual), tqdm.format_interval(before)),
        f", and up to {tqdm.format_interval(most)} if every attack has to meet every image" * (most > usual),
    )
    own = [job for job in jobs if job.defence is study.disco and job.settings.budget and not job.skip_reason]
    if usual > LONG_SECONDS and own and plan.target is None:
        _first_look(study, own[0], pace)


def _preparation(study: Study, plan: Plan, jobs: Sequence[Job], pace: Pace, images: int) -> float:
    seconds = 0.0
    for job in {job.row: job for job in jobs}.values():
        defence, answer = job.defence, pace.seconds_per_answer(job, "fp32")
        is_sampled = defence.is_random and not defence.is_exact
        seconds += answer * (CLEAN_DRAWS * plan.clean_images + plan.draws * images if is_sampled else plan.clean_images)
        name = defence.title().replace("-", "_")
        if isinstance(defence, NoiseSource) and name in NOISES and getattr(plan.noise, name) is None:
            size = len(study.validation())
            seconds += (TRIAL_LEVELS + 1) * size * draws_for(size) * pace.seconds_per_answer(job, pace.fastest(plan))
    for job in [job for job in jobs if job.settings.surrogate == "copy" and job.imitation][:1]:
        own = job.defence.network
        if isinstance(own, Disco) and own.folder and (photos := attackers_images(own.folder, plan)):
            recipe = copy_recipe(own.folder, photos, plan)
            routes = 1 if own.particles.has_shared else own.particles.count
            passes = len(photos) * (recipe.train.epochs or 1) * (1 + recipe.passes) * routes
            seconds += passes * PASSES_PER_GRADIENT * pace.seconds_per_answer(job, pace.fastest(plan))
    return seconds


def _first_look(study: Study, job: Job, pace: Pace) -> None:
    """The strongest attack, with as many queries as a minute pays for."""
    images, labels = study.examples
    reliable = (job.defence.variant(0).accuracy(images, labels, CLEAN_DRAWS) == 1).nonzero().flatten()
    answers = LOOK_SECONDS / pace.seconds_per_answer(job, job.precision)
    if not len(reliable := reliable[: max(1, int(answers / FEWEST_QUERIES))]):
        return
    queries = min(job.settings.queries, max(FEWEST_QUERIES, int(answers / len(reliable))))
    settings = job.settings.model_copy(update={"queries": queries, "draws": LOOK_DRAWS})
    batches = replace(job, settings=settings, marks=()).run(images, Goal(labels), reliable)
    left = accuracy_estimate(torch.cat([outcomes[0].scores for _, outcomes in batches]))
    log.info(
        "A first look: at %s %.4g, %s leaves %s of %d images after %d queries. Expect the verdict to be lower.",
        *(settings.attack.norm, settings.epsilon[0], settings.attack.title(), left, len(reliable), queries),
    )
