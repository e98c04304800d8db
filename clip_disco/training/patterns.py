"""The perturbations that hardening trains on: tiles of many sizes and shapes, in colour or in grey.

A query attack can learn only a few hundred numbers about an image, so it works in such coarse bases. Smooth patterns
and those that follow the image's edges are left out on purpose. The evolution attacks use both, and so show whether
the hardening carries over to patterns that it has never seen.
"""

import torch
from torch import Tensor

from clip_disco.attacks.norms import TINY, Ball, per_image
from clip_disco.defences.draws import RandomSource

SMALLEST_TILE, LARGEST_TILE = 1 / 56, 1 / 5  # of the short side
OBLONG_SHARE, MOST_OBLONG, GREY_SHARE = 0.3, 8.0, 0.25
# Tiles of one or two pixels stand for an attacker with gradients. At the full l-infinity radius nothing resists him.
FINE_RADIUS = {"linf": 0.4, "l2": 1.0}
RANDOM_START = 0.1  # against a gradient's mean size of 1


class Patterns:
    """One basis for each image, and the sum of the gradients so far, which picks the worst pattern in it."""

    def __init__(self, clean: Tensor, ball: Ball, fine_share: Tensor | float, rng: RandomSource) -> None:
        count, _, height, width = clean.shape
        fine, size, oblong, aspect, grey, *offsets = rng.uniform((count, 7), clean.device).unbind(1)
        is_fine = fine < fine_share
        side = min(height, width) * SMALLEST_TILE * (LARGEST_TILE / SMALLEST_TILE) ** size
        stretch = torch.where(oblong < OBLONG_SHARE, MOST_OBLONG ** (2 * aspect - 1), 1.0)
        sides = (torch.where(is_fine, 1 + (size > 0.5), side * part).round() for part in (stretch, 1 / stretch))
        self._rows, self._columns = map(_same_tile, (height, width), sides, offsets, strict=True)
        self._is_grey = per_image((grey < GREY_SHARE) & ~is_fine)
        self._ball = Ball(ball.norm, per_image(ball.radius * torch.where(is_fine, FINE_RADIUS[ball.norm], 1.0)))
        self._clean, self._sum = clean, RANDOM_START * rng.normal(clean.shape, clean.device)

    def add(self, gradients: Tensor) -> None:
        """Those of earlier passes stay in, which averages over the routes and views."""
        self._sum += gradients / per_image(gradients.abs().mean((1, 2, 3)).clamp_min(TINY**2))

    def attacked(self) -> Tensor:
        tiles = self._rows @ self._sum @ self._columns
        tiles = torch.where(self._is_grey, tiles.mean(1, keepdim=True), tiles)
        if self._ball.norm == "l2":  # or pixels that cannot move would use up the radius
            tiles = tiles * torch.where(tiles > 0, self._clean < 1, self._clean > 0)
        return (self._clean + self._ball.steepest(tiles)).clamp_(0, 1)


def _same_tile(length: int, side: Tensor, offset: Tensor) -> Tensor:
    """[B, 1, length, length]: whether two places along an axis share a tile."""
    side = side.clamp_min(1)[:, None]
    tile = (torch.arange(length, device=side.device) + (offset[:, None] * side).floor()) // side
    return (tile[:, None, :, None] == tile[:, None, None, :]).float()
