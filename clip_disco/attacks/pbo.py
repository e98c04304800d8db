"""P-BO (Cheng et al., ICML 2024): Bayesian optimisation, with a surrogate's margin as the prior mean."""

import torch
from torch import Tensor
from torch.nn import functional as F

from clip_disco.answers import margin
from clip_disco.attacks.draws import Draws
from clip_disco.attacks.score_oracle import LARGEST_MARGIN, ScoreOracle
from clip_disco.attacks.transfer import SURROGATE_VALUES
from clip_disco.config.attack import AttackSettings

RANDOM_POINTS = 10
REFIT_EVERY = 10
REMEMBERED = 200  # a Gaussian process costs the cube of this, so it sees only the latest points
EXPLORATION = 3.0
ASCENT_STEP = 0.05


def pbo(oracle: ScoreOracle, settings: AttackSettings, draws: Draws) -> None:
    from clip_disco.attacks.prior_process import PriorProcess  # gpytorch is slow to import

    channels, height, width = oracle.clean.shape[1:]
    grid = (channels, min(height, settings.pbo.grid), min(width, settings.pbo.grid))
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
        labels = oracle.labels[indices].repeat_interleave(points.shape[1])
        losses = -margin(oracle.surrogate(images_at(indices, points)), labels).nan_to_num(0.0, 0.0, 0.0)
        return torch.cat([points, losses.to(points.dtype).view(len(indices), -1, 1)], dim=-1)

    def most_promising(indices: Tensor) -> Tensor:
        """[B, 1, dimensions]: the best upper confidence bound that sign-gradient ascent finds from random starts."""
        bound = process.upper_bound(indices, EXPLORATION) if process.seen else lambda inputs: inputs[..., -1]
        points = 2 * draws.uniform(len(indices), settings.pbo.starts, dimensions) - 1
        for _ in range(settings.pbo.steps):
            with torch.enable_grad():
                points.requires_grad_()
                (gradients,) = torch.autograd.grad(bound(with_prior(indices, points)).sum(), points)
            points = (points.detach() + ASCENT_STEP * gradients.nan_to_num().sign()).clamp(-1, 1)
        best = bound(with_prior(indices, points)).nan_to_num(-torch.inf).argmax(1)
        return points[torch.arange(len(indices)), best, None]

    process = PriorProcess(len(oracle.clean), dimensions, REMEMBERED, oracle.is_random, oracle.clean.device)
    at_once = max(1, SURROGATE_VALUES // (settings.pbo.starts * oracle.clean[0].numel()))
    while len(active := oracle.active()):
        # With nothing observed the posterior is the prior, so the first query is the surrogate's own best point.
        if 0 < process.seen < RANDOM_POINTS:
            points = 2 * draws.uniform(len(active), 1, dimensions) - 1
        else:
            if process.seen and process.seen % REFIT_EVERY == 0:
                process.refit(active)
            points = torch.cat([most_promising(part) for part in active.split(at_once)])
        oracle.climb(active, images_at(active, points))
        losses = -oracle.last_margins.masked_fill(oracle.last_margins.abs() == LARGEST_MARGIN, 0)
        process.observe(active, with_prior(active, points)[:, 0], losses)
