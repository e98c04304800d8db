"""The `data` command: what a source holds, as a table and as a contact sheet."""

import io
from pathlib import Path

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from clip_disco.config.recipe import DataPreview, DataSettings
from clip_disco.data.batches import Batches
from clip_disco.data.class_names import mean_nothing
from clip_disco.data.images import Preprocess
from clip_disco.data.labelled import LabelledImages
from clip_disco.data.sources import open_source
from clip_disco.data.splits import Splits, divide, limited, without_repeats
from clip_disco.data.summary import check_trainable, print_splits
from clip_disco.data.walk import CONTACT_SHEET
from clip_disco.errors import DiscoError
from clip_disco.files import write_atomically
from clip_disco.inspection.plots import PLAIN_TEXT, shortened
from clip_disco.terminal import printable

TILE, GAP = 64, 4
COLUMNS = {"train": 8, "validation": 3, "test": 3}
MOST_ROWS = 60
AUTHOR = "clip-disco data"  # in the PNG file, to tell our sheet from a user's picture


def show_data(settings: DataPreview) -> None:
    data, path = settings.data, Path(settings.output_dir).expanduser() / CONTACT_SHEET
    if path.exists() and not _is_ours(path):
        raise DiscoError(f"{path} is not a contact sheet of this command. Move it, or set another output_dir.")
    source = open_source(data)
    whole = divide(source, data)
    splits = limited(without_repeats(Splits(whole.train.first(data.train_images), whole.validation, whole.test)), data)
    notes = [source.origin]
    if mean_nothing(source.classes, {}):
        notes.append("These names say nothing to CLIP, so adapters get a trained head unless the recipe has prompts.")
    print_splits(source.classes, splits, notes)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically({path: _contact_sheet(source.classes, splits, data)})
    print(f"The contact sheet is {printable(str(path))}")
    check_trainable(source)


def _is_ours(path: Path) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            return picture.info.get("Author") == AUTHOR
    except OSError:
        return False


def _contact_sheet(classes: list[str], splits: Splits, data: DataSettings) -> bytes:
    """A row for each class, or for an even sample of them, and a panel for each split."""
    labels = np.unique(np.linspace(0, len(classes) - 1, min(len(classes), MOST_ROWS)).round().astype(int))
    with matplotlib.rc_context(PLAIN_TEXT):
        figure = Figure(figsize=(12, 0.8 + 0.68 * len(labels)), layout="constrained")
        panels = figure.subplots(1, len(COLUMNS), sharey=True, width_ratios=list(COLUMNS.values()))
        for axes, (name, columns) in zip(panels, COLUMNS.items(), strict=True):
            axes.imshow(_tiles(getattr(splits, name), labels, columns, data))
            axes.set(title=name, xticks=[], frame_on=False)
            axes.tick_params(length=0)
        panels[0].set_yticks((np.arange(len(labels)) + 0.5) * (TILE + GAP), shortened([classes[n] for n in labels]))
        figure.savefig(file := io.BytesIO(), format="png", metadata={"Author": AUTHOR})
    return file.getvalue()


def _tiles(images: LabelledImages, labels: np.ndarray, columns: int, data: DataSettings) -> np.ndarray:
    sheet = np.ones((len(labels), TILE + GAP, columns, TILE + GAP, 3), np.float32)
    chosen = images.take(np.concatenate([np.flatnonzero(images.labels == label)[:columns] for label in labels]))
    filled = dict.fromkeys(labels.tolist(), 0)
    for pixels, found in Batches(chosen, Preprocess(size=(TILE, TILE), bits=data.bits), torch.device("cpu")):
        for tile, label in zip(pixels, found.tolist(), strict=True):
            sheet[np.searchsorted(labels, label), :TILE, filled[label], :TILE] = tile.permute(1, 2, 0)
            filled[label] += 1
    return sheet.reshape(len(labels) * (TILE + GAP), -1, 3)
