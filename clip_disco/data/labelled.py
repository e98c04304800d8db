"""Labelled images that stay encoded until they are used."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from xxhash import xxh3_64_intdigest

from clip_disco.data.images import Preprocess, decode
from clip_disco.data.walk import split_named
from clip_disco.errors import DiscoError
from clip_disco.terminal import progress_bar

SAMPLE_BYTES = 4096
UNCOMPRESSED = (b"BM", b"P", b"II", b"MM")  # how BMP, PPM and TIFF files start


@dataclass(frozen=True)
class LabelledImages:
    """Some rows of a table whose one column, `image`, holds paths or memory-mapped bytes."""

    table: Dataset
    rows: np.ndarray
    labels: np.ndarray  # one for each of `rows`
    # The keys of the table's rows, as far as they are known. All that is taken from here shares them.
    _keys: dict[Dataset, np.ndarray] = field(default_factory=dict, repr=False, compare=False)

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

    def paths(self) -> list[str]:
        """Of each image's file, or empty where it has none."""
        paths = [path for chunk in self._chunks() for path in chunk.field("path").to_pylist()]
        return [paths[row] or "" for row in self.rows]

    def keys(self) -> np.ndarray:
        """A 64-bit hash of each image's file, which copies share under any name and in any kind of source."""
        if (known := self._keys.get(self.table)) is None:
            known = self._keys[self.table] = np.zeros(len(self.table), np.uint64)
        if len(wanted := np.unique(self.rows[known[self.rows] == 0])):
            chunks, start = self._chunks(), 0
            with progress_bar("comparing files", len(wanted), "image", len(wanted) > 20_000, leave=False) as bar:
                for chunk in chunks:
                    contents, paths = chunk.field("bytes"), chunk.field("path")
                    for row in wanted[slice(*np.searchsorted(wanted, [start, start + len(chunk)]))].tolist():
                        known[row] = _key(
                            contents[row - start].as_buffer(), paths[row - start].as_py(), (row, len(known))
                        )
                        bar.update()
                    start += len(chunk)
        return known[self.rows]

    def _chunks(self) -> list[Any]:
        return self.table.with_format("arrow")[:]["image"].chunks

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


def _key(contents: Any, path: str | None, place: tuple[int, int]) -> int:
    if contents:
        return _sampled_hash(len(contents), lambda start, length: bytes(memoryview(contents)[start : start + length]))
    with suppress(OSError), open(path or "", "rb", buffering=0) as file:  # noqa: PTH123
        if size := os.fstat(file.fileno()).st_size:
            return _sampled_hash(size, lambda start, length: (file.seek(start), file.read(length))[1])
    # Unreadable files are not copies of each other. What tells them apart must survive moving the source.
    parts = Path(path or "").parts
    return xxh3_64_intdigest(repr((parts[-2:], list(map(split_named, parts[-3:-2])), place)).encode())


def _sampled_hash(size: int, read: Callable[[int, int], bytes]) -> int:
    """Compressed pictures that differ do so in length or all along, so three samples spare reading all of ImageNet."""
    head = read(0, SAMPLE_BYTES)
    if size <= 3 * SAMPLE_BYTES or head.startswith(UNCOMPRESSED):
        return xxh3_64_intdigest(head + read(SAMPLE_BYTES, size))
    return xxh3_64_intdigest(head + read(size // 2, SAMPLE_BYTES) + read(size - SAMPLE_BYTES, SAMPLE_BYTES), size)


def _file_state(path: str | None) -> bytes:
    status = Path(path).stat() if path and Path(path).exists() else None
    return repr(status and (path, status.st_size, status.st_mtime_ns)).encode()
