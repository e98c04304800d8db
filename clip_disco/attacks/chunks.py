"""The order in which SignHunter and RayS flip signs: the whole flattened image, its halves, its quarters, ..."""

import math

import torch
from torch import Tensor


def chunk_bounds(values: int, smallest_share: float, most: int) -> Tensor:
    """[n, 2] starts and ends of one sweep, cut short once it has `most` chunks."""
    levels, count = [], 0
    for level in range(math.ceil(math.log2(values)) + 1):
        size = math.ceil(values / 2**level)
        if count >= max(most, 1) or size < smallest_share * values:
            break
        starts = torch.arange(0, values, size)
        levels.append(torch.stack([starts, starts + size], dim=1))
        count += len(starts)
    return torch.cat(levels)
