"""Give the gated router as much noise as the validation accuracy allows."""

from torch import Tensor

from clip_disco.calibration import Calibrated, accuracy_drop, calibrate, drawn_margins, draws_for
from clip_disco.config.recipe import Precision, Recipe
from clip_disco.routing import Router, SubsetRouter, router_for
from clip_disco.seeds import derive_seed
from clip_disco.training.measure import HeldOut

START, LEAST, MOST = 4.0, 0.5, 128.0


def calibrate_spread(validation: HeldOut, recipe: Recipe, precision: Precision) -> Calibrated:
    particles, seed = validation.particles, derive_seed(recipe.seed, "spread")

    def margins(router: Router, draws: int) -> Tensor:
        def of_batch(images: Tensor, labels: Tensor) -> list[Tensor]:
            return [drawn_margins(lambda repeats: router.answers(particles, images, repeats, precision), labels, draws)]

        return validation.gather(of_batch)[0]

    ensemble = margins(SubsetRouter(particles.count, particles.count), 1)

    def drop_at(spread: float) -> float:
        router = router_for(recipe.router.model_copy(update={"spread": spread}), particles.count, seed)
        return accuracy_drop(ensemble, margins(router, draws_for(validation.size)))

    return calibrate(drop_at, recipe.router.clean_drop, START, LEAST, MOST)
