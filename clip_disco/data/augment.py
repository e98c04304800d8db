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
    mirror = torch.where((flip < 0) & settings.flip, -1.0, 1.0)
    angle, scale = turn * math.radians(settings.rotate), 1 + zoom * settings.zoom
    cos, sin = angle.cos() / scale, angle.sin() / scale
    # The grid runs from -1 to 1 on both axes, so a rotation must allow for the image's aspect.
    across = [cos * mirror, -sin * height / width, _shift(right, settings.shift, width)]
    along = [sin * mirror * width / height, cos, _shift(down, settings.shift, height)]
    transform = torch.stack(across + along, dim=1).view(-1, 2, 3)
    grid = F.affine_grid(transform, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False).clamp_(0, 1)


def _shift(noise: Tensor, share: float, length: int) -> Tensor:
    """In grid units, and by whole pixels, so that a shift alone blurs nothing."""
    most = round(share * length)
    return (noise * (most + 0.5)).round().clamp(-most, most) * 2 / length
