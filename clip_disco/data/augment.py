"""Flip, shift, rotate and zoom a whole batch in one resampling."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from clip_disco.config.recipe import AugmentSettings

NOISE_VALUES = 5  # flip, shift right, shift down, rotation, zoom


def augment(images: Tensor, noise: Tensor, settings: AugmentSettings) -> Tensor:
    """`noise` is [B, NOISE_VALUES], uniform in [0, 1). The caller draws it, so batches can be split freely."""
    if settings == AugmentSettings():
        return images
    height, width = images.shape[-2:]
    flip, right, down, turn, zoom = (2 * noise.to(images.device) - 1).unbind(1)
    shifts = _shift(right, settings.shift, width), _shift(down, settings.shift, height)
    angle = turn * math.radians(settings.rotate)
    return warped(images, (flip < 0) & settings.flip, *shifts, angle, 1 + zoom * settings.zoom, "border")


def warped(
    images: Tensor, is_mirrored: Tensor, right: Tensor, down: Tensor, angle: Tensor, scale: Tensor, padding: str
) -> Tensor:
    """Each image by its own [B] values. A shift of 2 is the whole side."""
    height, width = images.shape[-2:]
    mirror, cos, sin = torch.where(is_mirrored, -1.0, 1.0), angle.cos() / scale, angle.sin() / scale
    # The grid runs from -1 to 1 on both axes, so a rotation must allow for the image's aspect.
    across = [cos * mirror, -sin * height / width, right]
    along = [sin * mirror * width / height, cos, down]
    transform = torch.stack(across + along, dim=1).view(-1, 2, 3)
    grid = F.affine_grid(transform, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode=padding, align_corners=False).clamp_(0, 1)


def _shift(noise: Tensor, share: float, length: int) -> Tensor:
    """In grid units, and by whole pixels, so that a shift alone blurs nothing."""
    most = round(share * length)
    return (noise * (most + 0.5)).round().clamp(-most, most) * 2 / length
