"""An opponent tries everything: take each image's worst result over all attacks, and over retries."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from clip_disco.evaluation.results import Row, WorstCase
from clip_disco.intervals import accuracy_estimate

RETRIES = (1, 2, 5, 10, 20, 50, 100, 1000)


def worst_cases(rows: Sequence[Row]) -> list[WorstCase]:
    """A case is left out where no attack of its kind ran at its radius."""
    measured = [row for row in rows if row.status == "measured"]
    kinds = dict.fromkeys((row.defence, row.norm, row.epsilon, row.uses_surrogate) for row in measured)
    cases = []
    for defence, norm, epsilon, has_surrogate in kinds:
        within = [row for row in measured if (row.defence, row.norm) == (defence, norm) and row.epsilon <= epsilon]
        # Of equal results the first is named, so the largest radius goes first.
        allowed = sorted(
            (row for row in within if has_surrogate or not row.uses_surrogate), key=lambda row: -row.epsilon
        )
        opponent: Any = "with a surrogate" if has_surrogate else "without a surrogate"
        scores = torch.tensor([row.trial_scores or [row.image_scores] for row in allowed], dtype=torch.float64)
        lowest = scores.amin(0)  # [trials, images]
        estimate = accuracy_estimate(lowest.mean(0))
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
                fooled_within=fooled_within(lowest, _draws(allowed[0])),
                image_scores=lowest.mean(0).tolist(),
                image_attacks=[allowed[index].run for index in scores.mean(1).argmin(0).tolist()],
            )
        )
    return cases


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
