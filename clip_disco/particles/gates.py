"""How strongly each rank component of each adapter acts in one pass."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Gates:
    routes: int
    images: int
    # Asked once for each adapted layer: (tokens, rank) -> [routes, images, 1 or tokens, K * rank].
    weights: Callable[[int, int], Tensor]


def fixed_gates(coefficients: Tensor) -> Gates:
    """The same [N, B, K] weights of whole adapters in every layer: one-hot rows pick a particle."""
    routes, images, _ = coefficients.shape
    return Gates(routes, images, lambda tokens, rank: coefficients.repeat_interleave(rank, dim=-1)[:, :, None])
