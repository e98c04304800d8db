"""The one dial: as much hardening and as large views as the clean accuracy that the user will spend pays for."""

import logging
from typing import Any

from clip_disco.calibration import FEWEST_IMAGES, accuracy_drop, calibrate
from clip_disco.config.recipe import Precision, RouterSettings
from clip_disco.defences.calibration import Validation
from clip_disco.defences.disco import Disco
from clip_disco.training.measure import ANSWERS, HeldOut

log = logging.getLogger(__name__)

SAFE_STRENGTH = 0.5  # docs/results.md shows what it costs
PRECISION = 1.2


def choose_strength(images: HeldOut, settings: RouterSettings, precision: Precision) -> dict[str, Any]:
    """The fields of the log's `calibrated` event. Its `drop` is None where there are too few images to measure it."""
    disco = Disco.of(images.particles, settings)
    if not (disco.particles.has_shared or settings.views):
        return {"strength": 1.0, "drop": None}
    if images.size < FEWEST_IMAGES:
        log.warning(
            "%d validation images cannot tell what the defence costs in accuracy, so router.strength is a fixed %g. "
            "With %d or more, `clip-disco tune` measures it.",
            *(images.size, SAFE_STRENGTH, FEWEST_IMAGES),
        )
        return {"strength": SAFE_STRENGTH, "drop": None}
    log.info("Choosing router.strength on %d validation images", images.size)
    validation = Validation(
        images.size, lambda of: images.gather(lambda *batch: [of(*batch)])[0], images.seed, precision, ANSWERS
    )
    clean = validation.margins(disco.undefended())

    def drop_at(strength: float) -> float:
        margins = validation.margins(disco.with_strength(strength))
        # Hardening makes all answers less sure. That is no error, but the smoothed count would take it for one.
        return accuracy_drop(clean, margins * clean.abs().nanmedian() / margins.abs().nanmedian().clamp_min(1e-9))

    found = calibrate(drop_at, settings.clean_drop, *disco.strengths, precision=PRECISION)
    log.info("router.strength is %.2g, for %.2f points of validation accuracy", found.level, 100 * found.drop)
    if found.level < SAFE_STRENGTH:
        log.warning("That is a weak defence. `clip-disco tune SET_DIR router.clean_drop=0.03` spends 3 points on it.")
    return {"strength": found.level, "drop": found.drop}
