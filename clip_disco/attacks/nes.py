"""NES (Ilyas et al., ICML 2018): estimate the gradient from pairs of opposite probes, and step against it."""

from typing import Annotated

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from clip_disco.attacks.base import ALL_STRATEGIES, Attack
from clip_disco.attacks.norms import per_image
from clip_disco.attacks.rng import Rng
from clip_disco.attacks.score_oracle import ScoreOracle

LARGE_PROBES = 3.0


class NesLinf(Attack):
    name = "nes-linf"
    section = "nes"
    strategies = ALL_STRATEGIES - {"remeasure"}

    pairs: PositiveInt = 10
    probe: PositiveFloat = 0.5
    step: PositiveFloat = 0.3
    momentum: Annotated[float, Field(ge=0, le=1)] = 0.9

    def run(self, oracle: ScoreOracle, rng: Rng) -> None:
        deviations = oracle.clean.new_ones(len(oracle.clean), 1, 1, 1) * oracle.ball.pixel_radius(oracle.clean)
        deviations *= self.probe * (LARGE_PROBES if oracle.smallest_step else 1)
        deviations.clamp_min_(oracle.resolution)
        velocity = torch.zeros_like(oracle.clean)
        if len(active := oracle.active()):
            oracle.move(active, oracle.best[active])
        while len(active := oracle.active(3)):  # one pair, and the new iterate
            pairs = min(self.pairs, (int(oracle.left()[active].min()) - 1) // 2)
            current, ball = oracle.best[active], oracle.ball.of(active)
            gradients = _gradients(oracle, active, current, pairs, deviations[active], rng)
            gradients = velocity[active] = gradients.add_(velocity[active], alpha=self.momentum)
            # Steps of one size end up jittering with the estimate's noise, so they shrink as the budget runs out.
            step = self.step * (1 - oracle.used / (oracle.budget + 1))
            oracle.move(active, ball.project(oracle.clean[active], current - step * ball.steepest(gradients)))


class NesL2(NesLinf):
    name = "nes-l2"
    norm = "l2"


def _gradients(oracle: ScoreOracle, active: Tensor, images: Tensor, pairs: int, deviations: Tensor, rng: Rng) -> Tensor:
    gradients, most = torch.zeros_like(images), oracle.questions_at_once(2 * len(active))
    for done in range(0, pairs, most):
        directions = rng.normal(min(most, pairs - done), *images.shape)
        ahead, behind = (
            images.addcmul(directions, deviations, value=way).clamp_(0, 1).flatten(0, 1) for way in (1, -1)
        )
        slopes = oracle.slopes(active.repeat(len(directions)), ahead, behind).to(images.dtype)
        gradients += (slopes.view(-1, len(active), 1, 1, 1) * directions).sum(0)
    # Where the model is flat, any direction is better than standing still.
    return torch.where(per_image(gradients.flatten(1).any(1)), gradients, directions[0])
