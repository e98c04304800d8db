"""Turn a job's saved outcomes into a row of the results."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from clip_disco.defences.guarded import Guarded
from clip_disco.evaluation.jobs import Job
from clip_disco.evaluation.results import CurvePoint, Row
from clip_disco.evaluation.selection import Selection
from clip_disco.files import read_tensors
from clip_disco.intervals import accuracy_estimate


def described_row(job: Job, epsilon: float, chosen: Selection) -> Row:
    """What was asked, with no result yet."""
    settings, clean_scores = job.settings, torch.tensor(chosen.clean_scores[job.row], dtype=torch.float64)
    clean = accuracy_estimate(clean_scores)
    return Row(
        defence=job.row,
        router=job.defence.routing,
        noise=job.defence.noise,
        attack=settings.attack.title(),
        attack_settings=settings.attack.model_dump(mode="json"),
        strategy=settings.strategy,
        sees=settings.attack.sees,
        surrogate=settings.surrogate,
        norm=settings.attack.norm,
        epsilon=epsilon,
        queries=settings.budget,
        images=len(chosen.positions),
        clean_accuracy=clean.mean,
        clean_interval=(clean.low, clean.high),
        clean_images=len(clean_scores),
        status="n/a" if job.skip_reason else "measured",
        reason=job.skip_reason,
    )


def with_outcomes(row: Row, job: Job, folder: Path, trials: Sequence[Path]) -> Row:
    saved = [read_tensors(path, "scores", "queries", "curve", "falls", "answered") for path in trials]
    scores, queries, curves, falls, answered = (
        torch.stack([trial[name] for trial in saved]).double() for name in saved[0]
    )
    attacked = ~scores[0].isnan()
    by_image = {
        "images": int(attacked.sum()),
        "image_scores": [None if math.isnan(score) else score for score in scores.mean(0).tolist()],
        "image_queries": queries.mean(0).ceil().long().tolist(),
        "image_falls": [None if fall == torch.inf else int(fall) for fall in falls.median(0).values.tolist()],
        "files": [path.relative_to(folder).as_posix() for path in trials],
    }
    if not attacked.any():
        return row.model_copy(update=by_image | {"status": "not needed", "reason": "every image was lost already"})
    scores, queries, curves, answered = (values[:, attacked] for values in (scores, queries, curves, answered))
    by_mark = zip([*job.marks, row.queries], [*curves.mean(0).T, scores.mean(0)], strict=True)
    estimates = {mark: accuracy_estimate(values) for mark, values in by_mark}
    curve = [
        CurvePoint(queries=mark, robust_accuracy=e.mean, interval=(e.low, e.high)) for mark, e in estimates.items()
    ]
    results = by_image | {
        "robust_accuracy": curve[-1].robust_accuracy,
        "interval": curve[-1].interval,
        "mean_queries": queries.mean().item(),
        "curve": curve,
        "scoring": "exact" if job.defence.is_exact or not job.defence.is_random else f"{job.settings.draws} draws",
        "query_precision": job.precision,
    }
    if isinstance(job.defence, Guarded):
        results["mean_answered"] = answered.mean().item()
    if len(trials) > 1:
        results |= {"trial_deviation": scores.mean(1).std().item(), "trial_scores": scores.tolist()}
    return row.model_copy(update=results)
