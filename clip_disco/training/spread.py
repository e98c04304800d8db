"""Give the gated router as much noise as the validation accuracy allows."""

import torch
from torch import Tensor

from clip_disco.answers import is_correct
from clip_disco.calibration import Calibrated, calibrate, draws_for
from clip_disco.config.recipe import Precision, Recipe
from clip_disco.routing import router_for
from clip_disco.seeds import derive_seed
from clip_disco.training.measure import HeldOut

START, LEAST, MOST = 4.0, 0.5, 128.0


def calibrate_spread(validation: HeldOut, recipe: Recipe, precision: Precision) -> Calibrated:
    particles, draws = validation.particles, draws_for(validation.size)
    seed = derive_seed(recipe.seed, "spread")

    def ensemble(images: Tensor, labels: Tensor) -> list[Tensor]:
        return [is_correct(particles.all_logits(images, precision).mean(0), labels)]

    full = validation.gather(ensemble)[0].to(torch.float64).mean().item()

    def drop_at(spread: float) -> float:
        router = router_for(recipe.router.model_copy(update={"spread": spread}), particles.count, seed)
        (scores,) = validation.gather(
            lambda images, labels: [router.accuracy(particles, images, labels, draws, precision)]
        )
        return full - scores.mean().item()

    return calibrate(drop_at, recipe.router.clean_drop, START, LEAST, MOST)
