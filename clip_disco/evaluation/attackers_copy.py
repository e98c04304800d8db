"""Train what an opponent who has read the recipe would: the same kind of set, with his own seed and images."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import torch

from clip_disco import store
from clip_disco.config.recipe import USUAL_PASSES, Recipe, SourceSettings
from clip_disco.config.study import HeldOutData
from clip_disco.data.labelled import LabelledImages
from clip_disco.data.sources import open_source
from clip_disco.data.splits import Splits, shuffled
from clip_disco.errors import DiscoError
from clip_disco.evaluation.held_out import held_out_images, without_training_images
from clip_disco.evaluation.plan import Plan
from clip_disco.fingerprints import digest
from clip_disco.seeds import derive_seed
from clip_disco.training.finetune import train_set

log = logging.getLogger(__name__)

COPIES_FOLDER = "copies"
MOST_REPEATS = 10  # of the recipe's epochs, by which a copy makes up for having fewer images than the set


def attackers_images(set_dir: Path, plan: Plan) -> LabelledImages | None:
    """Never any that the set trained on."""
    manifest = store.read_manifest(set_dir)
    if not plan.surrogate.source:
        wanted = (HeldOutData() if plan.data.split == "all" else plan.data).model_copy(update={"split": "validation"})
        try:
            return held_out_images(manifest, wanted)
        except DiscoError:
            return None
    source = open_source(SourceSettings(source=plan.surrogate.source))
    images = shuffled(source.splits.get("train") or next(iter(source.splits.values())))
    if not len(images := without_training_images(manifest, images, plan.data.unseen)):
        raise DiscoError(f"surrogate.source: {source.location} holds only images that the set trained on")
    return images.relabel(source.classes, manifest.classes)


def copy_recipe(set_dir: Path, images: LabelledImages, plan: Plan) -> Recipe:
    manifest = store.read_manifest(set_dir)
    recipe, steps = manifest.recipe, store.trained_steps(set_dir)
    if not (epochs := plan.surrogate.epochs):
        as_long, own = steps * recipe.train.batch_size / len(images) if steps else torch.inf, recipe.train.epochs or 1
        epochs = min(max(as_long, own), MOST_REPEATS * own)
    changes = {
        "seed": derive_seed(recipe.seed, "attacker's copy", plan.seed),
        "overwrite": False,
        "model": store.with_pretrained(recipe.model, plan.pretrained),
        "data": recipe.data.changed(
            {"train_images": None, "validation_images": 0, "test_images": 0, "unlabelled": None}
        ),
        "train": recipe.train.changed({"epochs": epochs, "log_with": []}),
        "train.hardening.passes": USUAL_PASSES if _met_transfers(manifest) else recipe.passes,
    }
    return recipe.changed(changes)


def train_copy(set_dir: Path, images: LabelledImages, plan: Plan, folder: Path) -> Path:
    """The copy's folder. A finished one is kept for later runs, and an unfinished one resumes."""
    recipe, classes = copy_recipe(set_dir, images, plan), store.read_manifest(set_dir).classes
    name = digest(recipe.model_dump(exclude={"output_dir"}), images.keys().tobytes(), images.labels.tobytes(), classes)
    folder = folder / COPIES_FOLDER / name
    if not (folder / store.MANIFEST).exists():
        epochs = recipe.train.epochs
        log.info("Training the attacker's copy of the set, for %.3g epochs on %d images", epochs, len(images))
        # The report alone goes to the standard output. A copy is meant to have no held-out images.
        with torch.enable_grad(), redirect_stdout(sys.stderr), _quiet(logging.getLogger(train_set.__module__)):
            splits = Splits(images, images.first(0), images.first(0))
            train_set(recipe.model_copy(update={"output_dir": str(folder)}), classes, splits)
    return folder


def copy_note(set_dir: Path, images: LabelledImages, plan: Plan) -> str:
    origin = plan.surrogate.source or "the validation images"
    note = f"The attacker's copy of {set_dir.name} was trained with the set's recipe on {len(images)} images: {origin}."
    if _met_transfers(store.read_manifest(set_dir)):
        note += " It is hardened in today's way, and not with train.transfer, so the figure may be too high."
    return note


def _met_transfers(manifest: store.Manifest) -> bool:
    return bool(manifest.retired.get("transfer", {}).get("share"))


@contextmanager
def _quiet(logger: logging.Logger) -> Iterator[None]:
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = False
