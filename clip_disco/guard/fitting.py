"""Fit the guard and the confidence of a saved model, and store them beside it."""

import logging
from collections.abc import Iterable, Sized
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from clip_disco.config.use import GuardFitting
from clip_disco.data.batches import Batches
from clip_disco.data.splits import Splits
from clip_disco.defences.base import Defence
from clip_disco.errors import DiscoError
from clip_disco.guard.confidence import ASKS, fit_temperature, label_changes
from clip_disco.guard.features import Features
from clip_disco.guard.likeness import FEWEST_IMAGES, Likeness, TooFewImages
from clip_disco.guard.stored import Fitted, read_fitted, save_fitted
from clip_disco.loading import load
from clip_disco.store import GUARD
from clip_disco.terminal import progress_bar

log = logging.getLogger(__name__)

VALIDATION_IMAGES = 500  # the most that are worth their passes
ENOUGH_IMAGES = 500
REPEATED_IMAGES = 100
BATCH = 32


class Images(Sized, Iterable[tuple[Tensor, Tensor]], Protocol):
    """Batches of pixels and labels."""


def fit_after_training(folder: Path, splits: Splits, device: torch.device) -> None:
    """Unless the folder has a guard for this very set. The set is of use without one, so too few images only warn."""
    if _current(folder):
        return
    model = load(folder, device=device)
    images, validation = (
        Batches(role.first(most), model.preprocess, device)
        for role, most in ((splits.train, GuardFitting().images), (splits.validation, VALIDATION_IMAGES))
    )
    try:
        fit_and_save(folder, model, images, validation)
    except TooFewImages as error:
        (folder / GUARD).unlink(missing_ok=True)
        log.warning("%s, so this set has none", error)


@torch.no_grad()
def fit_and_save(folder: Path, model: Defence, images: Images, validation: Images | None) -> dict[str, Any]:
    """`images` are like the honest traffic, and need no labels. Returns what was found, as plain values."""
    likeness = fit_likeness(model, images)
    found: dict[str, Any] = {"images": len(likeness.references) + len(likeness.traffic), "temperature": 1.0}
    if found["images"] < ENOUGH_IMAGES:
        log.warning("The guard was fitted on %d images. It needs %d to be reliable.", found["images"], ENOUGH_IMAGES)
    if validation is not None and len(validation):
        found |= _confidence(model.variant(0), validation)
    else:
        log.warning("The confidence was not calibrated afresh, as there are no validation images")
        if earlier := _current(folder):
            found["temperature"] = earlier.temperature
    save_fitted(folder, Fitted(likeness, found["temperature"]))
    log.info(
        "Fitted the guard on %d images. The confidence's temperature is %.3g.", found["images"], found["temperature"]
    )
    return found


@torch.no_grad()
def fit_likeness(model: Defence, images: Images) -> Likeness:
    model, features, values = model.variant(0), None, []
    with progress_bar("fitting the guard", len(images), "image", leave=False) as bar:
        for batch in (batch for pixels, _ in images for batch in pixels.split(BATCH)):
            features = features or Features.of(model, batch)
            values.append(features.read(model, batch).cpu())
            bar.update(len(batch))
    if not features:
        raise TooFewImages(f"The guard needs {FEWEST_IMAGES} images or more, and has none")
    return Likeness.fit(features, torch.cat(values))


def _current(folder: Path) -> Fitted | None:
    with suppress(DiscoError):
        return read_fitted(folder)
    return None


def _confidence(model: Defence, validation: Images) -> dict[str, Any]:
    logits, labels, repeats = [], [], list[Tensor]()
    with progress_bar("calibrating the confidence", len(validation), "image", leave=False) as bar:
        for pixels, known in validation:
            logits.append(model.answers(pixels, 1)[0])
            labels.append(known)
            if len(again := pixels[: REPEATED_IMAGES - sum(part.shape[1] for part in repeats)]):
                repeats.append(torch.cat([logits[-1][None, : len(again)], model.answers(again, ASKS - 1)]).argmax(-1))
            bar.update(len(pixels))
    if not logits:
        return {}
    changes = label_changes(asked := torch.cat(repeats, 1))
    log.info("Within %d asks, the label changed for %s of %d validation images", ASKS, changes, asked.shape[1])
    temperature = fit_temperature(torch.cat(logits).cpu(), torch.cat(labels).cpu())
    return {"temperature": temperature, "label_changes": asdict(changes) | {"asks": ASKS, "images": asked.shape[1]}}
