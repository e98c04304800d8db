"""Attacks that take no query: gradient ascent on a surrogate, in the hope that the image fools the victim too."""

from collections.abc import Callable
from typing import ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F

from clip_disco.answers import Model
from clip_disco.attacks.base import Attack, SurrogateKind
from clip_disco.attacks.goal import Goal
from clip_disco.attacks.norms import TINY, Ball, per_image
from clip_disco.attacks.rng import Rng
from clip_disco.attacks.score_oracle import ScoreOracle

REACH = 2.5  # all steps together, in radii: enough to cross the ball
SMALLEST_ZOOM = 0.85
SURROGATE_VALUES = 2**21  # pixel values in one differentiated pass

Direction = Callable[[Tensor], Tensor]


class Transfer(Attack):
    """Leaves the transferred images as the oracle's best. By default, it takes plain PGD's steps."""

    section = "transfer"
    sees = "nothing"
    surrogate: ClassVar[SurrogateKind] = "given"
    strategies = frozenset()

    steps: PositiveInt = 20
    samples: PositiveInt = 4  # gradients averaged in each step, where the surrogate or the defence is random

    def run(self, oracle: ScoreOracle, rng: Rng) -> None:
        assert oracle.surrogate
        model, samples = oracle.surrogate.defended, self.samples if oracle.surrogate.is_random else 1
        for part in oracle.everyone.split(max(1, SURROGATE_VALUES // oracle.clean[0].numel())):
            direction = _mean_gradient(self._seen_by(model, rng), oracle.goal.of(part), samples)
            oracle.best[part] = self._search(direction, oracle.clean[part], oracle.ball.of(part), rng)

    def gradients(self, queries: int, is_random: bool) -> int:
        return self.steps * (self.samples if is_random else 1)

    def _seen_by(self, model: Model, rng: Rng) -> Model:
        return model

    def _search(self, direction: Direction, clean: Tensor, ball: Ball, rng: Rng) -> Tensor:
        return _ascend(direction, _start(clean, ball, rng.uniform(*clean.shape)), clean, ball, self.steps)


class TransferLinf(Transfer):
    name = "transfer"


class TransferL2(Transfer):
    name = "transfer-l2"
    norm = "l2"


class Momentum(Transfer):
    """Momentum (Dong et al., 2018), which also averages a random surrogate over the steps."""

    def _search(self, direction: Direction, clean: Tensor, ball: Ball, rng: Rng) -> Tensor:
        velocity = torch.zeros_like(clean)

        def smoothed(images: Tensor) -> Tensor:
            gradients = direction(images)
            return velocity.add_(gradients / per_image(gradients.abs().mean((1, 2, 3)).clamp_min(TINY)))

        return _ascend(smoothed, clean, clean, ball, self.steps)


class TransferMomentum(Momentum):
    """Over randomly resized inputs (Xie et al., 2019), which fits the surrogate less."""

    name = "transfer-momentum"

    def _seen_by(self, model: Model, rng: Rng) -> Model:
        return lambda images: model(_shrink_half(images, rng))


class TransferCopy(Momentum):
    """From the attacker's own copy, which he trained with the set's recipe."""

    name = "transfer-copy"
    surrogate = "copy"


class TransferCopyL2(TransferCopy):
    name = "transfer-copy-l2"
    norm = "l2"


class WhiteBox(Momentum):
    """From the victim's own weights. It is a reference, and no part of a worst case."""

    name = "white-box"
    surrogate = "victim"


class WhiteBoxL2(WhiteBox):
    name = "white-box-l2"
    norm = "l2"


def _start(clean: Tensor, ball: Ball, uniform: Tensor) -> Tensor:
    return ball.project(clean, clean + ball.pixel_radius(clean) * (2 * uniform - 1))


def _ascend(direction: Direction, images: Tensor, clean: Tensor, ball: Ball, steps: int) -> Tensor:
    for _ in range(steps):
        images = ball.project(clean, images + REACH / steps * ball.steepest(direction(images)))
    return images


def _mean_gradient(surrogate: Model, goal: Goal, samples: int) -> Direction:
    """Of the log-odds: the direction of cross-entropy's gradient, which itself vanishes on a sure model."""

    @torch.enable_grad()
    def gradient(images: Tensor) -> Tensor:
        images = images.detach().requires_grad_()
        return torch.autograd.grad(-goal.log_odds(surrogate(images)).sum(), images)[0].nan_to_num()

    return lambda images: torch.stack([gradient(images) for _ in range(samples)]).mean(0)


def _shrink_half(images: Tensor, rng: Rng) -> Tensor:
    """Each image, with chance one half, a little smaller and at a random place on black."""
    chosen, zoom, right, down = rng.uniform(4, len(images))
    scale = torch.where(chosen < 0.5, 1 / (1 - (1 - SMALLEST_ZOOM) * zoom), 1.0)
    slack, zero = scale - 1, torch.zeros_like(scale)
    transform = torch.stack([scale, zero, slack * (2 * right - 1), zero, scale, slack * (2 * down - 1)], dim=1)
    grid = F.affine_grid(transform.view(-1, 2, 3), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False).clamp(0, 1)
