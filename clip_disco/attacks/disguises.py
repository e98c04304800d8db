"""Changes that make an image look like another one to a guard, and keep something of how the model reads it."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from clip_disco.attacks.norms import per_image

# Images, other images, a [B] strength of about 0 to 1, and [B, DRAWS] numbers from -1 to 1 -> disguised images.
Disguise = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
DRAWS = 3 * 14 * 14


def crop(images: Tensor, others: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
    """Zoom, shift and turn."""
    scale, angle = (-strength * (0.3 + 0.3 * draws[:, 0])).exp(), strength * draws[:, 1] * math.radians(25)
    cos, sin = scale * angle.cos(), scale * angle.sin()
    across, down = 0.3 * strength * draws[:, 3:5].T
    matrices = torch.stack([cos, -sin, across, sin, cos, down], 1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def tint(images: Tensor, others: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
    """Change each channel's contrast, and add a smooth field of colour."""
    gains = (0.6 * per_image(strength) * draws[:, -images.shape[1] :, None, None]).exp()
    return 0.5 + gains * (images - 0.5) + 0.3 * per_image(strength) * _field(images, draws[:, 10:], 3, "bilinear")


def tiles(images: Tensor, others: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
    return images + 0.15 * per_image(strength) * _field(images, draws, 14, "nearest-exact").sign()


def blend(images: Tensor, others: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
    return images.lerp(others, 0.5 * per_image(strength))


def patch(images: Tensor, others: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
    """Cover a rectangle, of half the area at strength 1, with another image."""
    side = (strength[:, None] / 2).sqrt()
    rows, columns = (
        (torch.linspace(-1, 1, size, device=images.device) - (1 - side) * draws[:, [place]]).abs() < side
        for place, size in zip((5, 6), images.shape[2:], strict=True)
    )
    return torch.where(rows[:, None, :, None] & columns[:, None, None], others, images)


Kind = Literal["crop", "tint", "tiles", "blend", "patch"]
DISGUISES: dict[Kind, Disguise] = {"crop": crop, "tint": tint, "tiles": tiles, "blend": blend, "patch": patch}


def disguised(images: Tensor, others: Tensor, strengths: Tensor, draws: Tensor) -> Tensor:
    """Under every disguise in turn. `strengths` is [B, disguises], and 0 leaves one out."""
    images = images.clone()
    for disguise, strength in zip(DISGUISES.values(), strengths.T, strict=True):
        if len(rows := strength.nonzero().flatten()):
            images[rows] = disguise(images[rows], others[rows], strength[rows], draws[rows]).clamp_(0, 1)
    return images


def _field(images: Tensor, draws: Tensor, cells: int, mode: str) -> Tensor:
    channels = images.shape[1]
    return F.interpolate(draws[:, : channels * cells**2].view(-1, channels, cells, cells), images.shape[2:], mode=mode)
