"""Give the gated router as much noise as the validation accuracy allows."""

from clip_disco.calibration import Calibrated
from clip_disco.config.recipe import Precision, Recipe
from clip_disco.defences.calibration import Validation
from clip_disco.defences.disco import Disco
from clip_disco.defences.routing import router_for
from clip_disco.seeds import derive_seed
from clip_disco.training.measure import HeldOut


def calibrate_spread(images: HeldOut, recipe: Recipe, precision: Precision) -> Calibrated:
    disco = Disco(images.particles, router_for(recipe.router, images.particles.count))
    seed = derive_seed(recipe.seed, "spread")
    validation = Validation(images.size, lambda of: images.gather(lambda *batch: [of(*batch)])[0], seed, precision)
    return validation.strongest(disco, disco.ensemble(), recipe.router.clean_drop)
