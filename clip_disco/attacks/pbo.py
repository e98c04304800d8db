"""P-BO (Cheng et al., ICML 2024): Bayesian optimisation, with a surrogate's margin as the prior mean."""

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F

from clip_disco.attacks.base import ALL_STRATEGIES, Attack
from clip_disco.attacks.goal import LARGEST_LOSS
from clip_disco.attacks.rng import Rng
from clip_disco.attacks.score_oracle import ScoreOracle
from clip_disco.attacks.transfer import SURROGATE_VALUES

RANDOM_POINTS = 10
REFIT_EVERY = 10
REMEMBERED = 200  # a Gaussian process costs the cube of this, so it sees only the latest points
EXPLORATION = 3.0
ASCENT_STEP = 0.05


class Pbo(Attack):
    name = "pbo"
    surrogate = "given"
    strategies = ALL_STRATEGIES - {"reverse", "large-steps"}

    grid: PositiveInt = 56
    starts: PositiveInt = 20
    steps: PositiveInt = 50

    def gradients(self, queries: int, is_random: bool) -> int:
        return queries * self.starts * self.steps

    def run(self, oracle: ScoreOracle, rng: Rng) -> None:
        from clip_disco.attacks._prior_process import PriorProcess  # gpytorch is slow to import

        channels, height, width = oracle.clean.shape[1:]
        grid = (channels, min(height, self.grid), min(width, self.grid))
        dimensions = grid[0] * grid[1] * grid[2]

        def images_at(indices: Tensor, points: Tensor) -> Tensor:
            """[B, n, dimensions] points in [-1, 1] -> [B * n, C, H, W]."""
            changes = F.interpolate(points.reshape(-1, *grid), (height, width))
            rows = indices.repeat_interleave(points.shape[1])
            images = oracle.clean[rows] + oracle.ball.of(rows).radius * changes
            # The gradient passes through the clipping, or a value that starts below black could never come back.
            return images.detach().clamp(0, 1) + (images - images.detach())

        def with_prior(indices: Tensor, points: Tensor) -> Tensor:
            """The points, with the surrogate's loss as one more coordinate."""
            assert oracle.surrogate
            goal = oracle.goal.of(indices.repeat_interleave(points.shape[1]))
            losses = _as_losses(goal.margins(oracle.surrogate.network(images_at(indices, points))))
            return torch.cat([points, losses.to(points.dtype).view(len(indices), -1, 1)], dim=-1)

        def most_promising(indices: Tensor) -> Tensor:
            """[B, 1, dimensions]: the best upper confidence bound that sign ascent finds from random starts."""
            bound = process.upper_bound(indices, EXPLORATION) if process.seen else lambda inputs: inputs[..., -1]
            points = 2 * rng.uniform(len(indices), self.starts, dimensions) - 1
            for _ in range(self.steps):
                with torch.enable_grad():
                    points.requires_grad_()
                    (gradients,) = torch.autograd.grad(bound(with_prior(indices, points)).sum(), points)
                points = (points.detach() + ASCENT_STEP * gradients.nan_to_num().sign()).clamp(-1, 1)
            best = bound(with_prior(indices, points)).nan_to_num(-torch.inf).argmax(1)
            return points[torch.arange(len(indices)), best, None]

        process = PriorProcess(len(oracle.clean), dimensions, REMEMBERED, oracle.is_random, oracle.clean.device)
        at_once = max(1, SURROGATE_VALUES // (self.starts * oracle.clean[0].numel()))
        while len(active := oracle.active()):
            # With nothing observed the posterior is the prior, so the first query is the surrogate's own best point.
            if 0 < process.seen < RANDOM_POINTS:
                points = 2 * rng.uniform(len(active), 1, dimensions) - 1
            else:
                if process.seen and process.seen % REFIT_EVERY == 0:
                    process.refit(active)
                points = torch.cat([most_promising(part) for part in active.split(at_once)])
            oracle.climb(active, images_at(active, points))
            process.observe(active, with_prior(active, points)[:, 0], _as_losses(oracle.last_margins))


def _as_losses(margins: Tensor) -> Tensor:
    """To maximise. An infinite one would wreck the fit."""
    return -margins.masked_fill(margins.abs() == LARGEST_LOSS, 0)
