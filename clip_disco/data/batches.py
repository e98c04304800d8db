"""Batches of [0, 1] pixels on a device, decoded as they are used unless the whole set is small."""

import math
import os
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from clip_disco.data.images import Preprocess, to_unit_range
from clip_disco.data.labelled import LabelledImages
from clip_disco.errors import DiscoError

KEEP_BYTES = 256 * 2**20  # holds CIFAR-10 and STL-10
PASS_VALUES = 2**23  # pixel values in one batch of a plain pass over the images


class _Decoder(Dataset):
    def __init__(self, images: LabelledImages, preprocess: Preprocess) -> None:
        self.images, self.preprocess = images, preprocess

    def __getitem__(self, positions: np.ndarray) -> tuple[Tensor, Tensor] | DiscoError:
        try:
            return self.images.read(positions, self.preprocess), torch.tensor(self.images.labels[positions])
        except DiscoError as error:
            return error  # raised in a worker, its message would be buried in a traceback


class Batches:
    """With `keep`, a set that fits in `KEEP_BYTES` is decoded once and stays on the device."""

    def __init__(
        self,
        images: LabelledImages,
        preprocess: Preprocess,
        device: torch.device,
        *,
        workers: int | None = None,
        keep: bool = False,
    ) -> None:
        self.images, self.preprocess, self.device = images, preprocess, device
        # On a CPU the model already fills every core.
        default_workers = 0 if device.type == "cpu" else min(8, os.cpu_count() or 1)
        self.workers = default_workers if workers is None else workers
        self.kept: tuple[Tensor, Tensor] | None = None
        if keep and 0 < len(images) * math.prod(preprocess.shape) <= KEEP_BYTES:
            pixels, labels = zip(*self._decoded(self._in_order()), strict=True)
            self.kept = torch.cat(pixels), torch.cat(labels)

    def __len__(self) -> int:
        return len(self.images)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return self.at(self._in_order())

    def at(self, batches: Iterable[np.ndarray]) -> Iterator[tuple[Tensor, Tensor]]:
        """Images and labels for each array of positions."""
        if self.kept is None:
            for pixels, labels in self._decoded(batches):
                yield to_unit_range(pixels), labels
        else:
            for positions in batches:
                index = torch.as_tensor(positions, device=self.device)
                yield to_unit_range(self.kept[0][index]), self.kept[1][index]

    def _in_order(self) -> Iterator[np.ndarray]:
        size = max(1, PASS_VALUES // math.prod(self.preprocess.shape))
        return (np.arange(start, min(start + size, len(self))) for start in range(0, len(self), size))

    def _decoded(self, batches: Iterable[np.ndarray]) -> Iterator[tuple[Tensor, Tensor]]:
        loader = DataLoader(
            _Decoder(self.images, self.preprocess),
            sampler=batches,
            batch_size=None,
            num_workers=self.workers,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # or it would draw from the host program's stream
        )
        for batch in loader:
            if isinstance(batch, DiscoError):
                raise batch
            yield batch[0].to(self.device, non_blocking=True), batch[1].to(self.device, torch.long)
