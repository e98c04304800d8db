"""The `finetune` command: a recipe -> a saved set, with its test accuracy."""

import hashlib
import logging
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import InitProcessGroupKwargs, gather_object

from clip_disco import store
from clip_disco.config.earlier import as_earlier
from clip_disco.config.recipe import Recipe
from clip_disco.data.seen import SeenImages
from clip_disco.data.sources import open_source
from clip_disco.data.splits import Splits, divide, limited, without_repeats
from clip_disco.data.summary import check_trainable, print_splits
from clip_disco.data.unlabelled import with_unlabelled
from clip_disco.errors import DiscoError
from clip_disco.files import sole_writer
from clip_disco.guard.fitting import fit_after_training
from clip_disco.hardware import LONGEST_WAIT, join_processes
from clip_disco.training.checkpoint import (
    Checkpoint,
    decisive_settings,
    differences,
    has_hardening_keys,
    unfinished_settings,
)
from clip_disco.training.continuation import Parent, with_absolute_parent
from clip_disco.training.earlier_sets import divide_by_order, find_own
from clip_disco.training.metrics import check_trackers
from clip_disco.training.run import train_and_save
from clip_disco.training.schedule import usual_epochs
from clip_disco.training.start import checked, with_head

log = logging.getLogger(__name__)

MOST_LISTED_CLASSES = 30


def finetune(recipe: Recipe) -> Path:
    """Train on the recipe's own source, and return the set's folder."""
    recipe = with_absolute_parent(checked(recipe))
    accelerator, earlier = _accelerator(recipe), _earlier_run(recipe)
    # A run that an earlier release began, or finished, keeps that release's division of its images.
    old_digest = None if "data.test_share" in earlier else earlier.get("data")
    with accelerator.local_main_process_first():
        parent = Parent.of(recipe)
        source, is_old = (
            find_own(recipe.data, old_digest, allow_added=False) if old_digest else (open_source(recipe.data), False)
        )
    recipe = recipe.changed({"data.source": source.location})
    if is_old:
        classes, splits = source.classes, divide_by_order(source)
    else:
        check_trainable(source, parent.manifest.classes if parent else ())
        classes = parent.extended(source.classes) if parent else source.classes
        splits = divide(source, recipe.data, parent.seen if parent and parent.seen.pinned else None)
        splits = Splits(
            *(images.relabel(source.classes, classes) if len(images) else images for images in vars(splits).values())
        )
    folder = train_set(
        recipe, classes, splits, origin=source.origin, parent=parent, old_digest=old_digest if is_old else None
    )
    if accelerator.is_main_process:
        fit_after_training(folder, limited(splits, recipe.data), accelerator.device)
    accelerator.end_training()
    return folder


def train_set(
    recipe: Recipe,
    classes: list[str],
    splits: Splits,
    *,
    origin: str = "",
    parent: Parent | None = None,
    old_digest: str | None = None,
) -> Path:
    """Train on these images, labelled by `classes`, and save the set in the recipe's `output_dir`.

    The recipe's limits on images apply, but its `data.source` is not opened, and only a `parent` is gone on from.
    A run that was cut off resumes, and one that has finished is left alone.
    """
    folder, accelerator = Path(recipe.output_dir).expanduser(), _accelerator(recipe)
    earlier = _earlier_run(recipe)
    recipe = (as_earlier(recipe) if earlier and not has_hardening_keys(earlier) else recipe).settled()
    trainable = earlier.get("model.head.trainable")
    if trainable is None and parent and decisive_settings(parent.manifest.recipe).get("model.head.trainable"):
        trainable = True
    recipe = with_head(recipe if parent else recipe.model_copy(update={"init_from": None}), classes, trainable)
    seen, whole = None, replace(splits, train=splits.train.first(recipe.data.train_images))
    if not old_digest:
        inherited = parent.seen if parent else None
        whole = without_repeats(whole, inherited)
    splits = limited(whole, recipe.data)
    if accelerator.is_main_process:
        print_splits(classes, splits, [origin], MOST_LISTED_CLASSES)
    _warn_of_gaps(classes, splits, whole)
    if recipe.data.unlabelled:
        train = with_unlabelled(splits.train, recipe.data.unlabelled, list(vars(whole).values()))
        log.info("%d unlabelled images help to harden the set", len(train) - len(splits.train))
        splits, whole = replace(splits, train=train), replace(whole, train=train)
    if not old_digest:
        seen = SeenImages.of(vars(whole), inherited, pinned=bool(inherited and inherited.pinned))
    digest = old_digest or _digest(classes, splits)
    recipe = recipe.changed({"train.epochs": recipe.train.epochs or usual_epochs(recipe, len(splits.train))})

    with sole_writer(folder) if accelerator.is_main_process else nullcontext():
        checkpoint = Checkpoint(folder, recipe, digest, accelerator.is_main_process, by_order=bool(old_digest))
        if len(set(gather_object([checkpoint.notes.get("progress", {}).get("step")]))) > 1:
            raise DiscoError(f"Only some processes find {checkpoint.path}: output_dir must be shared among them")
        if not recipe.overwrite and _is_finished(folder, recipe, digest) and not checkpoint.notes:
            log.info("%s already holds this recipe's finished set. overwrite=true trains it again.", folder)
        else:
            train_and_save(recipe, classes, splits, digest, seen, parent, checkpoint, accelerator)
    for tracker in accelerator.trackers:
        tracker.finish()
    return folder


def _accelerator(recipe: Recipe) -> Accelerator:
    check_trackers(recipe.train.log_with)
    logs = Path(recipe.output_dir).expanduser() / "logs"
    trackers = {"log_with": recipe.train.log_with, "project_dir": logs} if recipe.train.log_with else {}
    # Particles run their own autocast, so that training and answering share one bf16 path. The loop
    # splits each batch itself, whatever the launcher's settings say.
    patience = InitProcessGroupKwargs(timeout=LONGEST_WAIT)
    accelerator = Accelerator(
        cpu=not torch.cuda.is_available(), mixed_precision="no", kwargs_handlers=[patience], **trackers
    )
    accelerator.gradient_accumulation_steps = 1
    join_processes(accelerator, recipe.train.threads)
    return accelerator


def _earlier_run(recipe: Recipe) -> dict[str, Any]:
    """The settings of the run in `output_dir` that this one may resume or repeat."""
    folder = Path(recipe.output_dir).expanduser()
    if (unfinished := unfinished_settings(folder)) or recipe.overwrite or not (folder / store.MANIFEST).exists():
        # With `overwrite`, only a run on the very same settings is resumed.
        open_keys = ["data", "model.head.trainable", *["train.epochs"] * (recipe.train.epochs is None)]
        wanted = decisive_settings(recipe.settled()) | {key: unfinished.get(key) for key in open_keys}
        return {} if recipe.overwrite and differences(unfinished, wanted) else unfinished
    manifest = store.read_manifest(folder)
    saved = decisive_settings(manifest.recipe) | {"data": manifest.data_digest}
    # The keys that its own release did not have.
    newer = ["data.test_share"] * (not manifest.seen) + ["train.hardening.passes"] * (manifest.format_version < 4)
    return {key: value for key, value in saved.items() if key not in newer}


def _digest(classes: list[str], splits: Splits) -> str:
    digest = hashlib.sha256(repr(classes).encode())
    for images in vars(splits).values():
        digest.update(
            b"%d:" % len(images) + images.keys().astype("<u8").tobytes() + images.labels.astype("<i8").tobytes()
        )
    return digest.hexdigest()


def _is_finished(folder: Path, recipe: Recipe, digest: str) -> bool:
    """Whether this very run's set is there. Any other set is refused."""
    if not (folder / store.MANIFEST).exists():
        return False
    manifest = store.read_manifest(folder)
    saved = decisive_settings(manifest.recipe) | {"data": manifest.data_digest}
    for key in ("spread", "strength"):
        if getattr(recipe.router, key) is None:
            saved[f"router.{key}"] = None  # the set holds the calibrated one
    if changed := differences(saved, decisive_settings(recipe) | {"data": digest}):
        raise DiscoError(
            f"{folder} already holds a set trained with {changed}. Set another output_dir, or overwrite=true."
        )
    store.weights_bytes(folder, manifest)  # a damaged set is not a finished one
    return True


def _warn_of_gaps(classes: list[str], splits: Splits, whole: Splits) -> None:
    if not len(splits.train):
        raise DiscoError("There are no training images")
    sizes = np.bincount(splits.train.labels, minlength=len(classes))
    if unseen := [name for name, size in zip(classes, sizes, strict=True) if not size]:
        log.warning(
            "%d classes have no training images, and may never be answered, such as %s", len(unseen), unseen[:5]
        )
    if not len(splits.validation):
        reason = "data.validation_images is 0" if len(whole.validation) else "too few images are held out"
        log.warning("No validation images, as %s: the last weights will be kept", reason)
    if not len(whole.test):
        log.warning("No test images, as too few images are held out: no accuracy will be reported")
