"""The `guard` command: fit the guard and the confidence of a saved set, or of what `protect` saved."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch

from clip_disco import store
from clip_disco.config.reading import read_settings
from clip_disco.config.recipe import SourceSettings
from clip_disco.config.study import HeldOutData
from clip_disco.config.use import GuardFitting
from clip_disco.data.batches import Batches
from clip_disco.data.labelled import LabelledImages
from clip_disco.data.sources import open_source, table_of_files
from clip_disco.data.splits import divide, shuffled
from clip_disco.data.walk import composed, images_below
from clip_disco.defences.protected import Protected
from clip_disco.errors import DiscoError
from clip_disco.evaluation.held_out import SOURCE_KEYS, held_out_images, outside_images
from clip_disco.evaluation.images import ArrayBatches
from clip_disco.files import sole_writer
from clip_disco.guard.fitting import VALIDATION_IMAGES, fit_and_save
from clip_disco.hardware import default_device, full_fp32
from clip_disco.loading import load
from clip_disco.training.earlier_sets import divide_by_order

log = logging.getLogger(__name__)


def fit_guard(set_dir: str | Path, data: Any = None, *, model: Any = None, **keys: Any) -> dict[str, Any]:
    """Write `guard.safetensors` into the folder, and return what was found. See docs/guard.md.

    `data` is a source, a dictionary of a plan's `data` keys, or arrays of images and labels.
    """
    arrays = data if isinstance(data, tuple) else None
    keys |= {} if arrays or data is None else {"data": data if isinstance(data, dict) else {"source": str(data)}}
    keys = {key: str(value) if isinstance(value, Path) else value for key, value in keys.items()}
    return fit_folder(Path(set_dir).expanduser(), read_settings(GuardFitting, None, keys=keys), model, arrays)


def fit_folder(folder: Path, settings: GuardFitting, model: Any = None, arrays: Any = None) -> dict[str, Any]:
    weight = next(model.parameters(), None) if isinstance(model, torch.nn.Module) else None
    device = default_device() if weight is None else weight.device
    loaded = load(folder, device=device, pretrained=settings.pretrained, model=model)

    def batches(images: LabelledImages, most: int) -> Batches:
        return Batches(images.first(most), loaded.preprocess, device)

    def given(most: int) -> ArrayBatches:
        return ArrayBatches(loaded.checked(arrays[0][:most]), arrays[1][:most], device)

    def role(name: str) -> LabelledImages:
        return _images(folder, loaded, settings.data, name)

    traffic = _images_below(Path(settings.traffic).expanduser()) if settings.traffic else None
    images = given(settings.images) if arrays and not traffic else batches(traffic or role("train"), settings.images)
    try:
        validation = given(VALIDATION_IMAGES) if arrays else batches(role("validation"), VALIDATION_IMAGES)
    except DiscoError as error:
        log.warning("%s", error)
        validation = None
    with sole_writer(folder), full_fp32(device):
        return fit_and_save(folder, loaded, images, validation)


def _images(folder: Path, loaded: Any, data: HeldOutData, role: str) -> LabelledImages:
    """The training or the validation images. With `data.split=all`, the whole source serves for both."""
    if isinstance(loaded, Protected):
        if not (data := data if data.source else loaded.data).source:
            raise DiscoError(f"{folder} has no record of its images. Name some with data.source=FOLDER.")
        wanted = data if data.split == "all" else data.model_copy(update={"split": role})
        return outside_images(wanted, loaded.classes)[0]
    manifest = store.read_manifest(folder)
    if data.split == "all" or role == "validation":
        return held_out_images(manifest, data if data.split == "all" else data.model_copy(update={"split": role}))
    try:
        source = open_source(
            SourceSettings(
                **({} if data.source else manifest.recipe.data.model_dump(include=SOURCE_KEYS))
                | data.model_dump(include=SOURCE_KEYS, exclude_none=True)
            )
        )
    except DiscoError as error:
        raise DiscoError(
            f"The guard needs images. Name them with data.source=... or traffic=FOLDER.\n{error}"
        ) from None
    return (divide(source, manifest.recipe.data) if manifest.seen else divide_by_order(source)).train


def _images_below(folder: Path) -> LabelledImages:
    if not (paths := sorted(images_below(folder), key=composed) if folder.is_dir() else []):
        raise DiscoError(f"traffic: {folder} is not a folder with images")
    return shuffled(LabelledImages(table_of_files(paths, "traffic"), np.arange(len(paths)), np.zeros(len(paths), int)))
