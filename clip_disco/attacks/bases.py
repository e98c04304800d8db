"""The shapes and scales of perturbation that the evolution attacks try. Which one works depends on the defence."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional as F

SMOOTH_GAIN = 1.5  # interpolation flattens a pattern, which would leave much of an l-infinity radius unused
SMALLEST_FIRST_TILE = 4  # pixels; the finest basis then has single ones
EDGE_WIDTH = 1 / 32  # of the short side


@dataclass(frozen=True)
class Basis:
    """A coarse grid of values, and the way that it is enlarged to the image."""

    grid: tuple[int, int, int]  # channels, rows, columns
    size: tuple[int, int]
    is_smooth: bool = False
    carrier: Tensor | None = field(default=None, compare=False)  # [B, 1 or C, H, W], which the grid's values scale

    def enlarged(self, values: Tensor, indices: Tensor) -> Tensor:
        """[R, *grid] -> [R, 1 or C, H, W], for the images at `indices`."""
        if self.is_smooth:
            return F.interpolate(values, self.size, mode="bicubic").mul_(SMOOTH_GAIN)
        tiles = F.interpolate(values, self.size, mode="nearest-exact")
        return tiles if self.carrier is None else tiles * self.carrier[indices]

    def finer(self) -> Basis:
        channels, *cells = self.grid
        return replace(self, grid=(channels, *(min(2 * n, side) for n, side in zip(cells, self.size, strict=True))))  # type: ignore[arg-type]


def tiles(images: Tensor, rows: int, columns: int, is_grey: bool = False, **others: bool | Tensor) -> Basis:
    """With so many cells along a length of the image's short side."""
    channels, height, width = images.shape[1:]
    down, across = (min(side, round(n * side / min(height, width))) for n, side in ((rows, height), (columns, width)))
    return Basis((1 if is_grey else channels, down, across), (height, width), **others)  # type: ignore[arg-type]


def usual_bases(images: Tensor, cells: int) -> list[Basis]:
    """The first has up to `cells` colour tiles along the short side. Those that coincide appear once."""
    cells = max(1, min(cells, min(images.shape[2:]) // SMALLEST_FIRST_TILE))
    half, quarter = -(-cells // 2), -(-cells // 4)
    found = [
        *(tiles(images, count, count) for count in (cells, half, 2 * cells, 4 * cells, quarter)),
        tiles(images, 2 * cells, 2 * cells, is_grey=True),
        tiles(images, quarter, 4 * cells),  # columns
        tiles(images, 4 * cells, quarter),  # rows
        tiles(images, cells, cells, is_smooth=True),
    ]
    return [*dict.fromkeys(found), tiles(images, cells, cells, is_grey=True, carrier=_edges(images))]


def _edges(images: Tensor) -> Tensor:
    """Whether each pixel is lighter than its surroundings. Tiles of this erase or sharpen the image's own texture."""
    grey, reach = images.mean(1, keepdim=True), max(1, round(EDGE_WIDTH * min(images.shape[2:]) / 2))
    return torch.where(grey > F.avg_pool2d(grey, 2 * reach + 1, 1, reach, count_include_pad=False), 1.0, -1.0)
