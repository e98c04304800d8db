"""Check the images and labels that a caller hands over, as tensors or as NumPy arrays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from clip_disco.data.images import Preprocess, check_pixels
from clip_disco.errors import DiscoError


def as_pixels(images: Any, preprocess: Preprocess | None = None) -> Tensor:
    images = torch.tensor(images.copy()) if isinstance(images, np.ndarray) else images
    check_pixels(images)
    if preprocess and images.shape[1:] != preprocess.shape:
        raise DiscoError(
            f"Expected images of shape [B, {', '.join(map(str, preprocess.shape))}], got "
            f"{list(images.shape)}. model.preprocess turns a PIL image into one."
        )
    return images


def as_labelled(images: Any, labels: Any) -> tuple[Tensor, Tensor]:
    images = as_pixels(images)
    labels = torch.as_tensor(labels.copy() if isinstance(labels, np.ndarray) else labels, device=images.device)
    if not len(images) or labels.shape != images.shape[:1] or labels.is_floating_point():
        raise DiscoError(
            f"Expected at least one image, and one whole-number label for each; "
            f"got {len(images)} images and {labels.dtype} labels of shape {list(labels.shape)}"
        )
    return images.float().clamp(0, 1).contiguous(), labels.long()
