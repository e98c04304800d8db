"""K low-rank adapters of one linear layer, computed together."""

import math

import torch
from torch import Tensor, nn

from clip_disco.particles.gates import Gates


class StackedLora(nn.Module):
    """Particle k adds `scale * B_k A_k` to the layer's weight, with A and B drawn and shaped as in PEFT."""

    def __init__(self, particles: int, rank: int, alpha: float, inputs: int, outputs: int) -> None:
        super().__init__()
        self.scale = alpha / rank
        bound = 1 / math.sqrt(inputs)
        self.lora_A = nn.Parameter(torch.empty(particles, rank, inputs).uniform_(-bound, bound))
        self.lora_B = nn.Parameter(torch.zeros(particles, outputs, rank))

    def forward(self, inputs: Tensor, outputs: Tensor, gates: Gates) -> Tensor:
        """Add the adapters' blend to the frozen layer's `outputs`, which this may overwrite.

        `inputs` and `outputs` are [N, B, tokens, width], or [1, B, tokens, width] while the N routes still agree.
        """
        down, up = self._stacked(outputs.dtype)
        weights = gates.weights(inputs.shape[2], self.lora_A.shape[1]) * self.scale
        middle = (inputs @ down.T) * weights.to(outputs.dtype)
        shape = (*middle.shape[:-1], outputs.shape[-1])
        rows = outputs.expand(shape).reshape(-1, shape[-1])
        # In place, a view would make autograd copy the whole gradient.
        add = torch.addmm if torch.is_grad_enabled() or len(outputs) < len(middle) else Tensor.addmm_
        return add(rows, middle.flatten(0, 2), up).view(shape)

    def gram(self) -> Tensor:
        """[K, K] inner products of the updates B_k A_k, from r x r products alone."""
        particles, rank, _ = self.lora_A.shape
        down, up = self._stacked(torch.float32)
        products = (down @ down.T) * (up @ up.T)
        return products.view(particles, rank, particles, rank).sum((1, 3)) * self.scale**2

    def _stacked(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """[K * r, inputs] and [K * r, outputs]."""
        return self.lora_A.flatten(0, 1).to(dtype), self.lora_B.mT.flatten(0, 1).to(dtype)
