"""Run one attack on one batch, distrust what it returns, and score it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from clip_disco.answers import Model, reveal
from clip_disco.attacks import ATTACKS
from clip_disco.attacks.draws import Draws
from clip_disco.attacks.label_oracle import LabelOracle
from clip_disco.attacks.norms import Ball, length
from clip_disco.attacks.oracle import Oracle, Task
from clip_disco.attacks.score_oracle import ScoreOracle
from clip_disco.attacks.transfer import transfer
from clip_disco.config.attack import AttackOptions, AttackSettings, uses_surrogate
from clip_disco.defences.base import Defence
from clip_disco.defences.foreign import Foreign
from clip_disco.errors import DiscoError

CPU_VALUES_PER_BATCH = 16 * 3 * 224**2  # a CPU gains nothing from more, and work is saved batch by batch
CURVE_SHARE_OF_DRAWS = 0.2


class NotDeterministic(DiscoError):
    """A model that seemed deterministic has answered one image in two ways."""


@dataclass(frozen=True)
class Outcome:
    """Of one attack at one radius, on the CPU. The first dimension of each tensor runs over the images."""

    adversarial: Tensor
    queries: Tensor
    scores: Tensor  # the chance that a fresh answer to the adversarial image is right
    distances: Tensor  # of the adversarial image; for a label attack, of the closest wrong one in any radius
    curve: Tensor  # [B, marks] the scores had the budget ended at each mark

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True)
class Contest:
    """`victim` answers the attack, and `judge` is the same defence in fp32 with draws of its own."""

    victim: Defence
    judge: Defence
    settings: AttackSettings
    surrogate: Model | None = None
    marks: Sequence[int] = ()


def why_not(settings: AttackSettings, defence: Defence, has_surrogate: bool) -> str | None:
    """The reason that an attack does not apply, if there is one."""
    if settings.kind.sees == "scores" and (settings.answer == "label" or not defence.gives_scores):
        return "it needs scores, and the answers are labels"
    if uses_surrogate(settings.attack, settings.strategy) and not has_surrogate:
        return "it needs a surrogate"
    return None


def images_per_batch(options: AttackOptions, images: Tensor) -> int:
    most = CPU_VALUES_PER_BATCH // images[0].numel() if images.device.type == "cpu" else options.batch_size
    return max(1, min(options.batch_size, most))


@torch.no_grad()
def attack_batch(
    contest: Contest, clean: Tensor, labels: Tensor, seed: int, on_queries: Callable[[int], object] = lambda count: None
) -> list[Outcome]:
    """One outcome for each radius. `on_queries` hears of every query made or saved: in all, the whole budget."""
    settings, judge = contest.settings, contest.judge
    clean, labels = clean.repeat(settings.runs, 1, 1, 1), labels.repeat(settings.runs)
    marks = torch.tensor(contest.marks, dtype=torch.long, device=clean.device)[:, None]
    curves = torch.full(
        (len(settings.epsilon) // settings.runs, len(clean), len(marks)), torch.nan, dtype=torch.float64
    )

    def scored(indices: Tensor, draws: int) -> list[tuple[Tensor, Tensor]]:
        results = oracle.results(indices)
        for ball, images in zip(oracle.balls, results, strict=True):
            _check_within_bounds(settings.attack, ball.of(indices), clean[indices], images)
        return [(images, judge.accuracy(images, labels[indices], draws)) for images in results]

    def before_charge(spent: Tensor, new: int) -> None:
        on_queries(new)
        if len(marks) and (passing := (oracle.spent <= marks) & (spent > marks)).any():
            for mark in passing.any(1).nonzero().flatten().tolist():
                indices = passing[mark].nonzero().flatten()
                found = scored(indices, math.ceil(CURVE_SHARE_OF_DRAWS * settings.draws))
                curves[:, indices.cpu(), mark] = torch.stack([scores for _, scores in found])

    sees_labels = settings.kind.sees == "labels"

    def answers(queries: Tensor, repeats: int) -> Tensor:
        return reveal(contest.victim.answers(queries, repeats), "label" if sees_labels else settings.answer)

    task = Task(answers, clean, labels, contest.victim.is_random, contest.surrogate, before_charge)
    oracle: Oracle = (LabelOracle if sees_labels else ScoreOracle)(task, settings)
    draws = Draws(seed, clean.device)
    if isinstance(oracle, ScoreOracle) and settings.uses("transfer-start"):
        transfer(oracle, settings, draws)
        oracle.move(oracle.everyone, oracle.best.clone())
    ATTACKS[settings.attack](oracle, settings, draws)
    on_queries(len(clean) * settings.budget - int(oracle.spent.sum()))

    outcomes: list[Outcome] = []
    finals = zip(scored(oracle.everyone, settings.draws), oracle.spent_for_each_ball(), curves, strict=True)
    for (images, scores), spent, curve in finals:
        if isinstance(judge, Foreign) and not judge.is_random and _contradicts(oracle, scores):
            raise NotDeterministic("The model's answers vary on attacked images. Set model.is_random=true.")
        distances = oracle.distances if isinstance(oracle, LabelOracle) else length(settings.kind.norm, images - clean)
        curve = torch.where(curve.isnan(), scores[:, None], curve)
        by_radius = (values.cpu().chunk(settings.runs) for values in (images, spent, scores, distances, curve))
        outcomes += map(Outcome, *by_radius)
    return outcomes


def _contradicts(oracle: Oracle, scores: Tensor) -> bool:
    """A majority vote answers clean images alike, and shows that it is random only once an attack has stopped."""
    return bool((scores[oracle.is_broken().cpu()] > 0).any() or ((scores > 0) & (scores < 1)).any())


def _check_within_bounds(attack: str, ball: Ball, clean: Tensor, images: Tensor) -> None:
    if not (images.shape == clean.shape and ((images >= 0) & (images <= 1)).all() and ball.holds(clean, images).all()):
        raise RuntimeError(f"{attack} returned an image outside [0, 1] or its {ball.norm} radius")
