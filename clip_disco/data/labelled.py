"""Labelled images that stay encoded until they are used."""

import hashlib
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from clip_disco.data.images import Preprocess, decode
from clip_disco.errors import DiscoError


@dataclass(frozen=True)
class LabelledImages:
    """Some rows of a table whose one column, `image`, holds paths or memory-mapped bytes."""

    table: Dataset
    rows: np.ndarray
    labels: np.ndarray  # one for each of `rows`

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, positions: np.ndarray | slice) -> Self:
        return replace(self, rows=self.rows[positions], labels=self.labels[positions])

    def first(self, count: int | None) -> Self:
        return self.take(slice(count))

    def read(self, positions: np.ndarray, preprocess: Preprocess) -> Tensor:
        """[B, C, H, W] uint8 pixels."""
        rows = self.rows[positions].tolist()
        stored = zip(self.table[rows]["image"], rows, strict=True)
        return torch.stack([decode(image, preprocess, f"in row {row}") for image, row in stored])

    def file_names(self) -> Iterator[str]:
        """The file name of each row of the table that has one, without its folders."""
        for chunk in self.table.data.column("image").chunks:
            for path in chunk.field("path").drop_null().to_pylist():
                yield unicodedata.normalize("NFC", path.replace("\\", "/").rpartition("/")[2])

    def fingerprint(self) -> str:
        """Changes when the labels or the images do, judging files by their size and time."""
        found = hashlib.sha256(self.labels.astype("<i8").tobytes())
        for batch in self.table.select(self.rows).iter(1024):
            for stored in filter(None, batch["image"]):
                found.update(stored["bytes"] or _file_state(stored["path"]))
        return found.hexdigest()

    def relabel(self, own_classes: Sequence[str], classes: Sequence[str]) -> Self:
        """Number the labels by `classes`, matching on names."""
        if list(own_classes) == list(classes):
            return self
        index = {name: label for label, name in enumerate(classes)}
        if len(index) < len(classes):
            raise DiscoError("Two of the set's classes share a name, so the data must list the same classes")
        unknown = [own_classes[label] for label in np.unique(self.labels) if own_classes[label] not in index]
        if unknown:
            raise DiscoError(
                f"The data has {len(unknown)} classes that the set does not know, such as {unknown[:5]}. "
                f"The set's classes start with {list(classes[:5])}."
            )
        return replace(self, labels=np.array([index.get(name, -1) for name in own_classes])[self.labels])


def _file_state(path: str | None) -> bytes:
    status = Path(path).stat() if path and Path(path).exists() else None
    return repr(status and (path, status.st_size, status.st_mtime_ns)).encode()
