"""The images that a benchmark measures on: a source's files, or arrays that the caller has loaded."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clip_disco.data.batches import PASS_VALUES, Batches
from clip_disco.defences.calibration import Validation
from clip_disco.defences.inputs import as_labelled
from clip_disco.fingerprints import digest
from clip_disco.terminal import progress_bar


class ArrayBatches:
    """Looks like `Batches`."""

    def __init__(self, images: Any, labels: Any, device: torch.device | None = None) -> None:
        self.pixels, self.labels = (values.to(device) for values in as_labelled(images, labels))
        self.device, self.unreadable = self.pixels.device, dict[int, str]()

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return self.at(self.in_order(max(1, PASS_VALUES // self.pixels[0].numel())))

    def at(self, batches: Iterable[np.ndarray]) -> Iterator[tuple[Tensor, Tensor]]:
        return ((self.pixels[positions], self.labels[positions]) for positions in batches)

    def in_order(self, size: int) -> Iterator[np.ndarray]:
        return iter(np.split(self.readable(), range(size, len(self), size)))

    def readable(self) -> np.ndarray:
        return np.arange(len(self))


Images = Batches | ArrayBatches


def fingerprint(images: Images) -> str:
    if isinstance(images, Batches):
        return digest(images.images.fingerprint(), images.preprocess)
    return digest(images.pixels, images.labels)


def labels_of(images: Images) -> np.ndarray:
    return images.images.labels if isinstance(images, Batches) else images.labels.cpu().numpy()


def as_validation(images: Images, seed: int, precision: Any = "fp32") -> Validation:
    def over_batches(measure: Any) -> Tensor:
        results = []
        with progress_bar("calibrating", len(images), "image", leave=False) as bar:
            for pixels, labels in images:
                results.append(measure(pixels, labels))
                bar.update(len(pixels))
        return torch.cat(results, dim=-1)

    return Validation(len(images), over_batches, seed, precision)
