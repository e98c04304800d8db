"""Run one attack on one batch, distrust what it returns, and score it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from clip_disco.answers import reveal
from clip_disco.attacks.goal import Goal
from clip_disco.attacks.label_oracle import LabelOracle
from clip_disco.attacks.norms import Ball, length, per_image
from clip_disco.attacks.oracle import Oracle, Surrogate, Task
from clip_disco.attacks.rng import Rng
from clip_disco.attacks.score_oracle import ScoreOracle
from clip_disco.attacks.settings import AttackSettings
from clip_disco.defences.base import Defence
from clip_disco.defences.guarded import Guarded
from clip_disco.errors import DiscoError
from clip_disco.evaluation.guarding import GuardedRun

CURVE_SHARE_OF_DRAWS = 0.2
FIRST_LOOK, LOOKS_APART = 4, 1.2  # in queries: how often to see whether an image has fallen
DRAWS_TO_CONFIRM = 8


class NotDeterministic(DiscoError):
    """A model that seemed deterministic has answered one image in two ways."""


@dataclass(frozen=True)
class Outcome:
    """Of one attack at one radius, on the CPU. The first dimension of each tensor runs over the images."""

    adversarial: Tensor
    queries: Tensor
    scores: Tensor  # the chance that a fresh answer to the adversarial image is not what the attacker wants
    distances: Tensor  # of the adversarial image; for a label attack, of the closest wrong one in any radius
    curve: Tensor  # [B, marks] the scores had the budget ended at each mark
    falls: Tensor  # the queries after which most answers were wrong, or infinity
    answered: Tensor  # the queries that a guard let through; without one, all

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True)
class Setup:
    """`victim` answers the attack, and `judge` is the same defence in fp32 with draws of its own."""

    victim: Defence
    judge: Defence
    settings: AttackSettings
    surrogate: Surrogate | None = None
    marks: Sequence[int] = ()
    finds_falls: bool = False  # against a random model; without it, an image falls when its attack ends


def robust_scores(judge: Defence, images: Tensor, goal: Goal, draws: int) -> Tensor:
    chances = judge.accuracy(images, goal.classes, draws)
    return 1 - chances if goal.is_targeted else chances


def has_fallen(judge: Defence, images: Tensor, goal: Goal) -> Tensor:
    """[B] whether most fresh answers are wrong. One right answer settles it, so most images cost one pass."""
    fallen = robust_scores(judge, images, goal, 1) < 0.5
    if fallen.any() and not judge.is_exact:
        rows = fallen.nonzero().flatten()
        fallen[rows] = robust_scores(judge, images[rows], goal.of(rows), DRAWS_TO_CONFIRM) < 0.5
    return fallen


class _Progress:
    """Scores what the attack holds while it runs. The attack learns nothing of this, and is not charged for it."""

    def __init__(self, setup: Setup, clean: Tensor, goal: Goal) -> None:
        self.setup, self.clean, self.goal = setup, clean, goal
        self.marks = torch.tensor(setup.marks, dtype=torch.long, device=clean.device)[:, None]
        balls = len(setup.settings.epsilon) // setup.settings.runs
        self.curves = torch.full((balls, len(clean), len(self.marks)), torch.nan, dtype=torch.float64)
        self.falls = torch.full((balls, len(clean)), torch.inf)
        self._looks = setup.finds_falls and setup.victim.is_random
        self._next_looks = torch.full((len(clean),), FIRST_LOOK, dtype=torch.float32, device=clean.device)

    def held(self, oracle: Oracle, indices: Tensor) -> list[Tensor]:
        results = oracle.results(indices)
        for ball, images in zip(oracle.balls, results, strict=True):
            check_within_bounds(self.setup.settings.attack.title(), ball.of(indices), self.clean[indices], images)
        return results

    def before_charge(self, oracle: Oracle, spent: Tensor) -> None:
        judge, draws = self.setup.judge, math.ceil(CURVE_SHARE_OF_DRAWS * self.setup.settings.draws)
        if len(self.marks) and (passing := (oracle.spent <= self.marks) & (spent > self.marks)).any():
            for mark in passing.any(1).nonzero().flatten().tolist():
                indices = passing[mark].nonzero().flatten()
                for curve, images in zip(self.curves, self.held(oracle, indices), strict=True):
                    curve[indices.cpu(), mark] = robust_scores(judge, images, self.goal.of(indices), draws)
        # Each image has its own clock, and is looked at only when it is about to be charged again.
        if self._looks and len(
            due := ((oracle.spent >= self._next_looks) & (spent > oracle.spent)).nonzero().flatten()
        ):
            self._next_looks[due] = oracle.spent[due] * LOOKS_APART
            for falls, images in zip(self.falls, self.held(oracle, due), strict=True):
                if len(rows := falls[due.cpu()].isinf().nonzero().flatten()):
                    fallen = due[rows[has_fallen(judge, images[rows], self.goal.of(due[rows]))]]
                    falls[fallen.cpu()] = oracle.spent[fallen].float().cpu()


@torch.no_grad()
def attack_batch(
    setup: Setup, clean: Tensor, goal: Goal, seed: int, on_queries: Callable[[int], object] = lambda count: None
) -> list[Outcome]:
    """One outcome for each radius. `on_queries` hears of every query made or saved: in all, the whole budget."""
    settings, victim, attack = setup.settings, setup.victim, setup.settings.attack
    rows = torch.arange(len(clean), device=clean.device).repeat(settings.runs)
    clean, goal, sees_labels = clean[rows], goal.of(rows), attack.sees == "labels"
    progress = _Progress(setup, clean, goal)

    def shown(logits: Tensor) -> Tensor:
        return reveal(logits, "label" if sees_labels else settings.answer)

    def before_charge(spent: Tensor, new: int) -> None:
        on_queries(new)
        progress.before_charge(oracle, spent)

    task = Task(
        lambda queries, repeats: shown(victim.answers(queries, repeats)),
        clean.clone(),  # copies, so that an attack cannot move what it is measured against
        goal.of(torch.arange(len(clean), device=clean.device)),
        attack.norm,
        settings.epsilon,
        settings.budget,
        victim.is_random,
        settings.quantize,
        settings.protocol == "paper",
        setup.surrogate,
        before_charge,
    )
    oracle: Oracle = (LabelOracle if sees_labels else ScoreOracle)(task)
    guard: GuardedRun | None = victim.rules.open(victim.inner, oracle, shown) if isinstance(victim, Guarded) else None
    if guard:
        oracle.guard_with(guard, guard.ask)
    rng = Rng(seed, clean.device)
    attack.run(settings.wrapped(oracle, rng), rng)
    on_queries(len(clean) * settings.budget - int(oracle.spent.sum()))

    outcomes: list[Outcome] = []
    finals = progress.held(oracle, oracle.everyone), oracle.spent_for_each_ball(), progress.curves, progress.falls
    for ball, (images, spent, curve, falls) in enumerate(zip(*finals, strict=True)):
        scores = robust_scores(setup.judge, images, goal, settings.draws)
        if victim.scores_may_mislead and not victim.is_random and _contradicts(oracle, scores):
            raise NotDeterministic("The model's answers vary on attacked images. Set model.is_random=true.")
        distances = oracle.distances if isinstance(oracle, LabelOracle) else length(attack.norm, images - clean)
        curve = torch.where(curve.isnan(), scores[:, None], curve)
        falls = torch.where(scores < 0.5, falls.minimum(spent.cpu()), torch.inf)
        outcome = Outcome(images, spent, scores, distances, curve, falls, guard.answered if guard else spent.clone())
        outcome = Outcome(*(values.cpu() for values in outcome.tensors().values()))
        if guard:
            replayable = guard.replayable[ball], length(attack.norm, guard.replayable[ball] - clean)
            outcome = _with_replays(outcome, guard.lost_after[ball], *replayable, setup.marks)
        outcomes += map(Outcome, *(values.chunk(settings.runs) for values in outcome.tensors().values()), strict=True)
    return outcomes


def _with_replays(outcome: Outcome, after: Tensor, images: Tensor, distances: Tensor, marks: Sequence[int]) -> Outcome:
    """A guard gives the same pixels the same answer again, so one wrong answer within the radius loses the image."""
    is_lost = (after := after.cpu()).isfinite()
    return replace(
        outcome,
        adversarial=torch.where(per_image(is_lost), images.cpu(), outcome.adversarial),
        scores=outcome.scores * ~is_lost,
        distances=torch.where(is_lost, distances.cpu(), outcome.distances),
        curve=outcome.curve * (after[:, None] > torch.tensor(marks)),
        falls=outcome.falls.minimum(after),
    )


def _contradicts(oracle: Oracle, scores: Tensor) -> bool:
    """A majority vote answers clean images alike, and shows that it is random only once an attack has stopped."""
    return bool((scores[oracle.is_broken().cpu()] > 0).any() or ((scores > 0) & (scores < 1)).any())


def check_within_bounds(attack: str, ball: Ball, clean: Tensor, images: Tensor) -> None:
    if not (images.shape == clean.shape and ((images >= 0) & (images <= 1)).all() and ball.holds(clean, images).all()):
        raise RuntimeError(f"{attack} returned an image outside [0, 1] or its {ball.norm} radius")
