"""Train what an opponent who has read the recipe would: the same kind of set, with his own seed and images."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import torch

from clip_disco import store
from clip_disco.config.recipe import SourceSettings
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


def train_copy(set_dir: Path, images: LabelledImages, plan: Plan, folder: Path) -> Path:
    """The copy's folder. A finished one is kept for later runs, and an unfinished one resumes."""
    manifest = store.read_manifest(set_dir)
    recipe, steps = manifest.recipe, store.trained_steps(set_dir)
    if not (epochs := plan.surrogate.epochs):
        as_long = steps * recipe.train.batch_size / len(images) if steps else torch.inf
        epochs = min(max(as_long, recipe.train.epochs), MOST_REPEATS * recipe.train.epochs)
    changes = {
        "seed": derive_seed(recipe.seed, "attacker's copy", plan.seed),
        "overwrite": False,
        "model": store.with_pretrained(recipe.model, plan.pretrained),
        "data": recipe.data.model_copy(update={"train_images": None, "validation_images": 0, "test_images": 0}),
        "train": recipe.train.model_copy(update={"epochs": epochs, "log_with": []}),
        "router": recipe.router.model_copy(update={"spread": recipe.router.spread or 0.0}),
    }
    recipe = recipe.model_copy(update=changes)
    folder = (
        folder
        / COPIES_FOLDER
        / digest(
            recipe.model_dump(exclude={"output_dir"}),
            images.keys().tobytes(),
            images.labels.tobytes(),
            manifest.classes,
        )
    )
    if not (folder / store.MANIFEST).exists():
        log.info("Training the attacker's copy of the set, for %.3g epochs on %d images", epochs, len(images))
        # The report alone goes to the standard output. A copy is meant to have no held-out images.
        with torch.enable_grad(), redirect_stdout(sys.stderr), _quiet(logging.getLogger(train_set.__module__)):
            splits = Splits(images, images.first(0), images.first(0))
            train_set(recipe.model_copy(update={"output_dir": str(folder)}), manifest.classes, splits)
    return folder


@contextmanager
def _quiet(logger: logging.Logger) -> Iterator[None]:
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = False
