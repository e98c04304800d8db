"""Batches of [0, 1] pixels on a device, decoded as they are used unless the whole set is small."""

import logging
import math
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from clip_disco.data.images import Preprocess, to_unit_range
from clip_disco.data.labelled import LabelledImages
from clip_disco.errors import DiscoError

log = logging.getLogger(__name__)

UNREADABLE_IN_A_ROW = 20  # so many are no accident
KEEP_BYTES = 256 * 2**20  # holds CIFAR-10 and STL-10
PASS_VALUES = 2**23  # pixel values in one batch of a plain pass over the images
# Python's default way to start a worker runs the user's script again, and imports torch for every pass.
START_METHOD = "fork" if sys.platform == "linux" else None


class _Decoded(NamedTuple):
    pixels: Tensor
    labels: Tensor
    positions: list[int]
    unreadable: list[tuple[int, str]]  # where the next readable image stands in, and why


class _Decoder(Dataset):
    def __init__(self, images: LabelledImages, preprocess: Preprocess) -> None:
        self.images, self.preprocess = images, preprocess

    def __getitem__(self, positions: np.ndarray) -> _Decoded | DiscoError:
        with suppress(DiscoError):
            return _Decoded(
                self.images.read(positions, self.preprocess), self._labels(positions), positions.tolist(), []
            )
        try:
            pixels, stand_ins, errors = zip(*map(self._first_readable, positions), strict=True)
        except DiscoError as error:
            return error  # raised in a worker, its message would be buried in a traceback
        unreadable = [(int(position), error) for position, error in zip(positions, errors, strict=True) if error]
        return _Decoded(torch.cat(pixels), self._labels(np.array(stand_ins)), positions.tolist(), unreadable)

    def _labels(self, positions: np.ndarray) -> Tensor:
        return torch.tensor(self.images.labels[positions])

    def _first_readable(self, start: int) -> tuple[Tensor, int, str]:
        errors: list[str] = []
        for offset in range(min(UNREADABLE_IN_A_ROW, len(self.images))):
            position = (start + offset) % len(self.images)
            try:
                return self.images.read(np.array([position]), self.preprocess), position, errors[0] if errors else ""
            except DiscoError as error:
                errors.append(str(error))
        raise DiscoError(f"{len(errors)} images in a row are unreadable. Has the data moved?\n{errors[0]}")


class Batches:
    """With `keep`, a set that fits in `KEEP_BYTES` is decoded once and stays on the device.

    An unreadable image is named once, recorded in `unreadable` and left out of its batch. With `fills`, the next
    readable image takes its place, so that batches keep their size.
    """

    def __init__(
        self,
        images: LabelledImages,
        preprocess: Preprocess,
        device: torch.device,
        *,
        workers: int | None = None,
        keep: bool = False,
        fills: bool = False,
    ) -> None:
        self.unreadable: dict[int, str] = {}  # by position, among those asked for so far
        self.fills = fills
        self.images, self.preprocess, self.device = images, preprocess, device
        # On a CPU the model already fills every core.
        default_workers = 0 if device.type == "cpu" else min(8, os.process_cpu_count() or 1)
        self.workers = default_workers if workers is None else workers
        self.kept: tuple[Tensor, Tensor] | None = None
        if keep and 0 < len(images) * math.prod(preprocess.shape) <= KEEP_BYTES:
            pixels, labels, _ = zip(*self._decoded(self.in_order()), strict=True)
            self.kept = torch.cat(pixels), torch.cat(labels)

    def __len__(self) -> int:
        return len(self.images)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return self.at(self.in_order())

    def at(self, batches: Iterable[np.ndarray]) -> Iterator[tuple[Tensor, Tensor]]:
        """Images and labels for each array of positions."""
        for pixels, labels, positions in self._decoded(batches) if self.kept is None else self._from_kept(batches):
            if self.unreadable and not self.fills:
                rows = [row for row, position in enumerate(positions) if position not in self.unreadable]
                pixels, labels = pixels[rows], labels[rows]
            if len(labels):
                yield to_unit_range(pixels), labels

    def in_order(self, size: int | None = None) -> Iterator[np.ndarray]:
        size = size or max(1, PASS_VALUES // math.prod(self.preprocess.shape))
        return (np.arange(start, min(start + size, len(self))) for start in range(0, len(self), size))

    def readable(self) -> np.ndarray:
        """The positions of the images that have not proved unreadable."""
        return np.delete(np.arange(len(self)), list(self.unreadable))

    def _from_kept(self, batches: Iterable[np.ndarray]) -> Iterator[tuple[Tensor, Tensor, list[int]]]:
        assert self.kept
        for positions in batches:
            index = torch.as_tensor(positions, device=self.device)
            yield self.kept[0][index], self.kept[1][index], positions.tolist()

    def _decoded(self, batches: Iterable[np.ndarray]) -> Iterator[tuple[Tensor, Tensor, list[int]]]:
        loader = DataLoader(
            _Decoder(self.images, self.preprocess),
            sampler=batches,
            batch_size=None,
            num_workers=self.workers,
            multiprocessing_context=START_METHOD if self.workers else None,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # or it would draw from the host program's stream
        )
        for batch in loader:
            if isinstance(batch, DiscoError):
                raise batch
            for position, error in batch.unreadable:
                if position not in self.unreadable:
                    log.warning("%s. It is left out.", error.rstrip("."))
                self.unreadable[position] = error
            yield (
                batch.pixels.to(self.device, non_blocking=True),
                batch.labels.to(self.device, torch.long),
                batch.positions,
            )
