"""Attacks that take no query: gradient ascent on a surrogate, in the hope that the image fools the victim too."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from clip_disco.answers import Model
from clip_disco.attacks.draws import Draws
from clip_disco.attacks.norms import TINY, Ball, per_image
from clip_disco.attacks.score_oracle import ScoreOracle
from clip_disco.config.attack import AttackSettings

REACH = 2.5  # all steps together, in radii: enough to cross the ball
SMALLEST_ZOOM = 0.85
SURROGATE_VALUES = 2**21  # pixel values in one differentiated pass


def transfer(oracle: ScoreOracle, settings: AttackSettings, draws: Draws) -> None:
    """Leave the transferred images as the oracle's best, without a query."""
    surrogate, steps = oracle.surrogate, settings.transfer.steps
    assert surrogate
    for part in oracle.everyone.split(max(1, SURROGATE_VALUES // oracle.clean[0].numel())):
        clean, labels, ball = oracle.clean[part], oracle.labels[part], oracle.ball.of(part)
        if settings.attack == "transfer-momentum":
            oracle.best[part] = momentum_transfer(surrogate, clean, labels, ball, steps, draws)
        else:
            oracle.best[part] = pgd(surrogate, clean, labels, ball, steps, draws.uniform(*clean.shape))


def pgd(surrogate: Model, clean: Tensor, labels: Tensor, ball: Ball, steps: int, uniform: Tensor) -> Tensor:
    """Projected gradient descent (Madry et al., 2018), from the start that `uniform` draws from [0, 1) pick."""
    start = ball.project(clean, clean + ball.pixel_radius(clean) * (2 * uniform - 1))
    return _ascend(lambda images: _gradient(surrogate, images, labels), start, clean, ball, steps)


def momentum_transfer(surrogate: Model, clean: Tensor, labels: Tensor, ball: Ball, steps: int, draws: Draws) -> Tensor:
    """Momentum (Dong et al., 2018) over randomly resized inputs (Xie et al., 2019), which fits the surrogate less."""
    velocity = torch.zeros_like(clean)

    def direction(images: Tensor) -> Tensor:
        gradients = _gradient(lambda inputs: surrogate(_shrink_half(inputs, draws)), images, labels)
        return velocity.add_(gradients / per_image(gradients.abs().mean((1, 2, 3)).clamp_min(TINY)))

    return _ascend(direction, clean, clean, ball, steps)


def _ascend(direction: Callable[[Tensor], Tensor], images: Tensor, clean: Tensor, ball: Ball, steps: int) -> Tensor:
    for _ in range(steps):
        images = ball.project(clean, images + REACH / steps * ball.steepest(direction(images)))
    return images


def _gradient(surrogate: Model, images: Tensor, labels: Tensor) -> Tensor:
    """Of the log-odds against the label: the direction of cross-entropy's gradient, which vanishes on a sure model."""
    with torch.enable_grad():
        images = images.detach().requires_grad_()
        logits, index = surrogate(images), labels[:, None]
        log_odds = logits.scatter(1, index, -torch.inf).logsumexp(1) - logits.gather(1, index)[:, 0]
        return torch.autograd.grad(log_odds.sum(), images)[0].nan_to_num()


def _shrink_half(images: Tensor, draws: Draws) -> Tensor:
    """Each image, with chance one half, a little smaller and at a random place on black."""
    chosen, zoom, right, down = draws.uniform(4, len(images))
    scale = torch.where(chosen < 0.5, 1 / (1 - (1 - SMALLEST_ZOOM) * zoom), 1.0)
    slack, zero = scale - 1, torch.zeros_like(scale)
    transform = torch.stack([scale, zero, slack * (2 * right - 1), zero, scale, slack * (2 * down - 1)], dim=1)
    grid = F.affine_grid(transform.view(-1, 2, 3), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False).clamp(0, 1)
