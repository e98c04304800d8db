"""An opponent tries everything: take each image's worst result over all attacks, and over retries."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from clip_disco.evaluation.results import LOST, Results, Row, WorstCase
from clip_disco.intervals import Estimate, accuracy_estimate, paired_difference

RETRIES = (1, 2, 5, 10, 20, 50, 100, 1000)


def with_worst_cases(results: Results) -> Results:
    return results.model_copy(update={"worst_cases": worst_cases(results.rows, results.images_dropped)})


def worst_cases(rows: Sequence[Row], dropped: int = 0) -> list[WorstCase]:
    """A case is left out where no attack of its kind ran at its radius. The white box belongs to none."""
    measured = [row for row in rows if row.status != "n/a" and row.surrogate != "victim"]
    kinds = dict.fromkeys((row.defence, row.norm, row.epsilon, bool(row.surrogate)) for row in measured)
    cases = []
    for defence, norm, epsilon, has_surrogate in kinds:
        within = [row for row in measured if (row.defence, row.norm) == (defence, norm) and row.epsilon <= epsilon]
        # Of equal results the first is named, so the largest radius goes first.
        allowed = sorted((row for row in within if has_surrogate or not row.surrogate), key=lambda row: -row.epsilon)
        opponent: Any = "with a surrogate" if has_surrogate else "without a surrogate"
        scores = _scores(allowed)
        lowest = lowest_scores(allowed)
        estimate = accuracy_estimate(lowest.mean(0))
        over_all = accuracy_estimate(torch.cat([lowest.mean(0), lowest.new_zeros(dropped)]))
        cases.append(
            WorstCase(
                defence=defence,
                norm=norm,
                epsilon=epsilon,
                opponent=opponent,
                queries=max(row.queries for row in allowed),
                images=lowest.shape[1],
                robust_accuracy=estimate.mean,
                interval=(estimate.low, estimate.high),
                over_all_images=over_all.mean,
                over_all_interval=(over_all.low, over_all.high),
                tenth_falls_after=queries_to_fall(allowed, 0.1),
                half_falls_after=queries_to_fall(allowed, 0.5),
                fooled_within=fooled_within(lowest, _draws(next(row for row in allowed if row.scoring))),
                image_scores=lowest.mean(0).tolist(),
                image_attacks=[allowed[index].run for index in scores.mean(1).argmin(0).tolist()],
            )
        )
    return cases


def lowest_scores(rows: Sequence[Row]) -> Tensor:
    """[trials, images]. A lost image that some attack has spared counts as 0, which that attack could not beat."""
    scores = _scores(rows)
    lowest = scores.amin(0)
    return lowest.masked_fill((lowest <= LOST) & scores.isinf().any(0), 0.0)


def _scores(rows: Sequence[Row]) -> Tensor:
    return torch.tensor([row.trial_scores or [row.scores_or(math.inf)] for row in rows], dtype=torch.float64)


def case_difference(results: Results, case: WorstCase, other: str) -> Estimate | None:
    """`case` minus the `other` defence's under the same opponent, image by image."""
    wanted = (other, case.norm, case.epsilon, case.opponent)
    for found in results.worst_cases:
        if (found.defence, found.norm, found.epsilon, found.opponent) == wanted:
            return paired_difference(torch.tensor(case.image_scores), torch.tensor(found.image_scores))
    return None


def queries_to_fall(rows: Sequence[Row], share: float) -> int | None:
    """After which `share` of the images have fallen, each to its quickest attack, if so many ever do."""
    by_image = zip(*(row.image_falls for row in rows if row.image_falls), strict=True)
    falls = sorted(min(found) for each in by_image if (found := [fall for fall in each if fall is not None]))
    needed = math.ceil(round(share * _scores(rows).shape[-1], 6))
    return falls[needed - 1] if len(falls) >= needed else None


def fooled_within(scores: Tensor, draws: int | None) -> dict[int, float]:
    """The chance of at least one wrong answer in n tries of an attacked image, from exact scores or from `draws`.

    The nth power of a sampled score would overrate the defence. The share of n-subsets of the draws that are all
    right does not, but exists only up to n = `draws`.
    """
    if draws is None:
        return {tries: 1 - float(scores.pow(tries).mean()) for tries in RETRIES}
    taken = torch.arange(min(draws, RETRIES[-1]))
    all_right = (((scores[..., None] * draws).round() - taken).clamp_min(0) / (draws - taken)).cumprod(-1)
    return {tries: 1 - float(all_right[..., tries - 1].mean()) for tries in RETRIES if tries <= draws}


def _draws(row: Row) -> int | None:
    count = (row.scoring or "").partition(" ")[0]
    return int(count) if count.isdecimal() else None
