"""Distances between [B, C, H, W] images, and the balls that attacks must stay in."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

Norm = Literal["linf", "l2", "l0"]

TINY = 1e-12
ROUNDING = 1e-6  # how far float arithmetic may push a distance past its limit, both absolutely and relatively


def check_radius(norm: Norm, radius: float, key: str) -> None:
    if norm == "linf" and radius > 1:
        raise ValueError(f"{key}: l-infinity radii are in [0, 1] pixel units, got {radius:g}; is it {radius:g}/255?")
    if norm == "l0" and radius != int(radius):
        raise ValueError(f"{key}: an l0 radius is a whole number of pixels, got {radius:g}")


def per_image(values: Tensor) -> Tensor:
    return values[:, None, None, None]


def length(norm: Norm, changes: Tensor) -> Tensor:
    """[B]. l0 counts pixel positions, all channels together."""
    if norm == "l0":
        return (changes != 0).any(1).sum((1, 2)).float()
    return changes.abs().amax((1, 2, 3)) if norm == "linf" else changes.square().sum((1, 2, 3)).sqrt()


def unit(norm: Norm, changes: Tensor) -> Tensor:
    """Scaled to length 1, unless all zero."""
    return changes / per_image(length(norm, changes).clamp_min(TINY))


@dataclass(frozen=True)
class Ball:
    norm: Norm
    radius: Any  # a number or, under l-infinity or l2, a [B, 1, 1, 1] tensor with one for each image

    def of(self, indices: Tensor) -> Ball:
        """The ball of some of the images."""
        return Ball(self.norm, self.radius[indices]) if isinstance(self.radius, Tensor) else self

    def holds(self, clean: Tensor, images: Tensor) -> Tensor:
        return (per_image(length(self.norm, images - clean)) <= self.radius + ROUNDING * (1 + self.radius)).flatten()

    def pixel_radius(self, images: Tensor) -> Any:
        """How far every value can move at once, under l-infinity or l2."""
        return self.radius / (images[0].numel() ** 0.5 if self.norm == "l2" else 1)

    def steepest(self, gradients: Tensor) -> Tensor:
        """The step of the ball's radius that climbs furthest, under l-infinity or l2."""
        return self.radius * (gradients.sign() if self.norm == "linf" else unit("l2", gradients))

    def project(self, clean: Tensor, images: Tensor) -> Tensor:
        """Into the ball, under l-infinity or l2, and into [0, 1]."""
        if self.norm == "linf":
            return images.clamp(clean - self.radius, clean + self.radius).clamp_(0, 1)
        # Clipped first, or pixels that cannot move would use up the radius.
        changes = images.clamp(0, 1) - clean
        scale = (self.radius / per_image(length("l2", changes)).clamp_min(TINY)).clamp_max(1)
        return torch.addcmul(clean, changes, scale).clamp_(0, 1)

    def stretch(self, clean: Tensor, images: Tensor) -> Tensor:
        """The point of the ball's surface, under l-infinity or l2, that lies towards `images`."""
        return (clean + self.radius * unit(self.norm, images - clean)).clamp_(0, 1)
