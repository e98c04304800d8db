"""The `predict` command: files and folders -> a table, CSV or JSON Lines."""

import asyncio
import csv
import json
import logging
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from clip_disco.config.use import PredictSettings
from clip_disco.data.walk import composed, files_below, is_image
from clip_disco.errors import DiscoError
from clip_disco.files import spreadsheet_text
from clip_disco.serving.decoding import Decoders
from clip_disco.serving.predictor import Predictor
from clip_disco.terminal import print_table, progress_bar

log = logging.getLogger(__name__)

Record = dict[str, Any]  # `file`, and a prediction's keys or `error`


def predict(location: str, inputs: Sequence[Path], settings: PredictSettings, model: str | None = None) -> None:
    files = [file for path in inputs for file in _image_files(path)]
    predictor, failed = Predictor(location, settings, settings.seed, model), []

    def records() -> Iterator[Record]:
        for record in _classified(predictor, files, settings):
            if "error" in record:
                failed.append(record["error"])
            yield record

    shown = 0 if settings.answer == "label" else len(predictor.classes)
    if settings.answer.startswith("top-"):
        shown = min(shown, int(settings.answer.removeprefix("top-")))
    if settings.format == "csv":
        _print_csv(records(), shown, bool(settings.min_confidence))
    elif settings.format == "table":
        _print_table(records(), shown)
    else:
        for record in records():
            print(json.dumps(record))
    if failed:
        raise DiscoError("\n".join([f"{len(failed)} of {len(files)} files got no answer:", *failed[:20]]))


def _image_files(path: Path) -> list[str]:
    if not path.exists():
        raise DiscoError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [str(path)]
    files = sorted(files_below(path), key=composed)
    if others := [file for file in files if not is_image(file)]:
        log.warning("%d files in %s are passed over, as they are not images, such as %s", len(others), path, others[:5])
    if len(others) == len(files):
        raise DiscoError(f"{path} has no images")
    return list(filter(is_image, files))


def _classified(predictor: Predictor, files: list[str], settings: PredictSettings) -> Iterator[Record]:
    async def read(batch: list[str]) -> list[Tensor | DiscoError]:
        return await asyncio.gather(*(decoders.read({"bytes": None, "path": file}) for file in batch))

    decoders, size = Decoders(predictor.preprocess, math.inf), settings.batch_size
    with decoders, progress_bar("predicting", len(files), "image", len(files) > size, leave=False) as bar:
        for start in range(0, len(files), size):
            decoded = asyncio.run(read(batch := files[start : start + size]))
            pixels = [item for item in decoded if isinstance(item, Tensor)]
            predictions = iter(predictor(pixels, settings.draws) if pixels else ())
            for file, item in zip(batch, decoded, strict=True):
                yield {"file": file, **(next(predictions) if isinstance(item, Tensor) else {"error": str(item)})}
            bar.update(len(batch))


def _print_csv(records: Iterable[Record], shown: int, may_be_unsure: bool) -> None:
    ranks = ["", *(f"_{rank}" for rank in range(2, shown + 1))]
    keys = ["label", "index", "probability"] if shown else ["label", "index"]
    columns = ["file", *(key + rank for rank in ranks for key in keys), *["unsure"] * may_be_unsure, "error"]
    writer = csv.DictWriter(sys.stdout, columns, lineterminator="\n")
    writer.writeheader()
    for record in records:
        for rank, score in zip(ranks, record.pop("scores", ()), strict=False):
            record = {key + rank: value for key, value in score.items()} | record  # an unsure label stays empty
        writer.writerow({key: spreadsheet_text(value) for key, value in record.items()})


def _print_table(records: Iterable[Record], shown: int) -> None:
    def cells(record: Record) -> list[str]:
        if "error" in record:
            return ["(unreadable)", "", ""]
        first, *others = record.get("scores", [None])
        rest = ", ".join(f"{score['label']} {score['probability']:.1%}" for score in others)
        return [
            "(unsure)" if record.get("unsure") else record["label"],
            f"{first['probability']:.1%}" if first else "",
            rest,
        ]

    header = ["File", "Label", "Probability", "Then"][: 2 + min(shown, 2)]
    print_table("Predictions", header, [[record["file"], *cells(record)][: len(header)] for record in records])
