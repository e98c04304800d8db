"""HopSkipJump (Chen et al., IEEE S&P 2020): walk along the decision boundary towards the clean image, under l2."""

import math
from itertools import count

import torch
from pydantic import PositiveInt
from torch import Tensor

from clip_disco.attacks.base import AVERAGING, Attack
from clip_disco.attacks.label_oracle import LabelOracle
from clip_disco.attacks.norms import length, per_image, unit
from clip_disco.attacks.rng import Rng
from clip_disco.attacks.starts import find_wrong_starts

FINEST_TOLERANCE = 2**-16  # the authors' d^-1.5 is below what fp32 pixels resolve on large images
MOST_PROBES = 10_000
MOST_HALVINGS = 20
FIRST_PROBE_RADIUS = 0.1
LARGE_PROBE_RADIUS = 0.5  # of the distance to the clean image


class HopSkipJump(Attack):
    name = "hopskipjump"
    norm = "l2"
    sees = "labels"
    strategies = AVERAGING | {"large-steps"}

    probes: PositiveInt = 100

    def run(self, oracle: LabelOracle, rng: Rng) -> None:
        values = oracle.clean[0].numel()
        tolerance = max(values**-1.5, FINEST_TOLERANCE) if values > 4 else 0.01
        bisections = math.ceil(-math.log2(tolerance))
        current, started = oracle.clean.clone(), torch.zeros_like(oracle.everyone, dtype=torch.bool)
        find_wrong_starts(oracle, current, started, rng)
        _bisect(oracle, started.nonzero().flatten(), current, bisections)
        for step in count(1):
            active = oracle.active(2)
            if not len(active := active[started[active]]):
                return
            distances = length("l2", current[active] - oracle.clean[active])
            radii = distances * (LARGE_PROBE_RADIUS if oracle.smallest_step else math.sqrt(values) * tolerance)
            radii = radii.clamp_min(max(FIRST_PROBE_RADIUS * (step == 1), oracle.resolution * math.sqrt(values) / 2))
            # The last estimate leaves enough queries to use it.
            affordable = (oracle.left()[active] - bisections - 2).clamp_min(1)
            probes = affordable.clamp_max(min(int(self.probes * math.sqrt(step)), MOST_PROBES))
            normals = _normals(oracle, active, current[active], radii, probes, rng)
            jumped = _jump(oracle, active, current, normals * per_image(distances / math.sqrt(step)))
            _bisect(oracle, jumped, current, bisections)


def _bisect(oracle: LabelOracle, indices: Tensor, current: Tensor, bisections: int) -> None:
    """Move the wrong images `current[indices]` towards the clean ones, as far as they stay wrong."""
    clean, far = oracle.clean[indices], current[indices]
    low, high = torch.zeros(len(indices), device=far.device), torch.ones(len(indices), device=far.device)
    for _ in range(bisections):
        rows = oracle.can_ask(indices).nonzero().flatten()
        middle = (low[rows] + high[rows]) / 2
        wrong = oracle.is_adversarial(indices[rows], clean[rows].lerp(far[rows], per_image(middle)))
        high[rows[wrong]], low[rows[~wrong]] = middle[wrong], middle[~wrong]
    current[indices] = clean.lerp(far, per_image(high))
    oracle.keep(indices, current[indices])


def _normals(oracle: LabelOracle, indices: Tensor, points: Tensor, radii: Tensor, probes: Tensor, rng: Rng) -> Tensor:
    """Unit directions into the wrong side of the boundary at `points`, from each image's own number of probes."""
    signed, plain, balance = torch.zeros_like(points), torch.zeros_like(points), torch.zeros_like(radii)
    most, at_once = int(probes.max()), oracle.questions_at_once(len(indices))
    for done in range(0, most, at_once):
        turns = torch.arange(done, min(done + at_once, most), device=points.device)
        rows = (turns[:, None] < probes).nonzero()[:, 1]
        origins = points[rows]
        queries = unit("l2", rng.normal(*origins.shape)).mul_(per_image(radii[rows])).add_(origins).clamp_(0, 1)
        sides, moves = 2.0 * oracle.is_adversarial(indices[rows], queries) - 1, queries - origins
        balance.index_add_(0, rows, sides)
        plain.index_add_(0, rows, moves)
        signed.index_add_(0, rows, moves.mul_(per_image(sides)))
    baseline = torch.where(balance.abs() == probes, 0, balance / probes)
    return unit("l2", signed - per_image(baseline) * plain)


def _jump(oracle: LabelOracle, indices: Tensor, current: Tensor, steps: Tensor) -> Tensor:
    """Halve each step until it lands on the wrong side, move `current` there, and return the images that moved."""
    landed = torch.zeros_like(indices, dtype=torch.bool)
    for halvings in range(MOST_HALVINGS):
        rows = (~landed & oracle.can_ask(indices)).nonzero().flatten()
        if not len(rows):
            break
        tries = (current[indices[rows]] + steps[rows] / 2**halvings).clamp_(0, 1)
        wrong = oracle.is_adversarial(indices[rows], tries)
        current[indices[rows[wrong]]], landed[rows[wrong]] = tries[wrong], True
    return indices[landed]
