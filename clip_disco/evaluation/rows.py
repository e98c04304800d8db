"""Turn a job's saved outcomes into a row of the results."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from clip_disco.defences.base import Defence
from clip_disco.evaluation.jobs import Job
from clip_disco.evaluation.results import CurvePoint, Row
from clip_disco.evaluation.selection import Selection
from clip_disco.files import read_tensors
from clip_disco.intervals import accuracy_estimate


def described_row(job: Job, epsilon: float, defence: Defence, chosen: Selection) -> Row:
    """What was asked, with no result yet."""
    settings, clean = (
        job.settings,
        accuracy_estimate(torch.tensor(chosen.clean_scores[job.defence], dtype=torch.float64)),
    )
    return Row(
        defence=job.defence,
        router=defence.router,
        noise=defence.noise,
        attack=settings.attack,
        strategy=settings.strategy,
        norm=settings.kind.norm,
        epsilon=epsilon,
        queries=settings.budget,
        images=len(chosen.positions),
        clean_accuracy=clean.mean,
        clean_interval=(clean.low, clean.high),
        clean_images=len(chosen.clean_scores[job.defence]),
        status="n/a" if job.obstacle else "measured",
        reason=job.obstacle,
    )


def with_outcomes(row: Row, folder: Path, trials: Sequence[Path], marks: Sequence[int], **fields: Any) -> Row:
    saved = [read_tensors(path, "scores", "queries", "curve") for path in trials]
    scores, queries, curves = (torch.stack([trial[name] for trial in saved]).double() for name in saved[0])
    by_mark = zip([*marks, row.queries], [*curves.mean(0).T, scores.mean(0)], strict=True)
    estimates = {mark: accuracy_estimate(values) for mark, values in by_mark}
    curve = [
        CurvePoint(queries=mark, robust_accuracy=e.mean, interval=(e.low, e.high)) for mark, e in estimates.items()
    ]
    results = {
        "robust_accuracy": curve[-1].robust_accuracy,
        "interval": curve[-1].interval,
        "mean_queries": queries.mean().item(),
        "curve": curve,
        "image_scores": scores.mean(0).tolist(),
        "image_queries": queries.mean(0).ceil().long().tolist(),
        "files": [path.relative_to(folder).as_posix() for path in trials],
    }
    if len(trials) > 1:
        results |= {"spread": scores.mean(1).std().item(), "trial_scores": scores.tolist()}
    return row.model_copy(update=results | fields)
