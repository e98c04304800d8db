"""How strongly each rank component of each adapter acts in one pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor


@dataclass(frozen=True)
class Gates:
    routes: int
    images: int
    # Asked once for each adapted layer: (tokens, rank, dtype) -> [routes, images, 1 or tokens, K * rank].
    weights: Callable[[int, int, torch.dtype], Tensor]


def fixed_gates(coefficients: Tensor) -> Gates:
    """The same [N, B, K] weights of whole adapters in every layer: one-hot rows pick a particle."""

    @cache
    def weights(tokens: int, rank: int, dtype: torch.dtype) -> Tensor:
        return coefficients.to(dtype).repeat_interleave(rank, dim=-1)[:, :, None]

    return Gates(len(coefficients), coefficients.shape[1], weights)
