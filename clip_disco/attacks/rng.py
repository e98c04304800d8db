"""An attack's own random numbers."""

import torch
from torch import Tensor


class Rng:
    def __init__(self, seed: int, device: torch.device) -> None:
        self.generator, self.device = torch.Generator(device).manual_seed(seed), device

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device)

    def below(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self.generator, device=self.device)

    def signs(self, *shape: int) -> Tensor:
        return 2.0 * self.below(2, *shape) - 1
