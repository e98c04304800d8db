"""K low-rank adapters of one linear layer, computed together."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clip_disco.models.gates import Gates


@dataclass(frozen=True)
class LoraPair:
    """All K adapters as one pair of matrices."""

    down: Tensor  # [K * rank, inputs]
    up: Tensor  # [K * rank, outputs]
    rank: int
    ungated: int = 0  # leading rows, which act on every route

    def after(self, shared: LoraPair) -> LoraPair:
        down, up = torch.cat([shared.down, self.down]), torch.cat([shared.up, self.up])
        return LoraPair(down, up, self.rank, len(shared.down))

    def add_to(self, inputs: Tensor, outputs: Tensor, gates: Gates) -> Tensor:
        """Add the adapters' blend to the frozen layer's `outputs`, which this may overwrite.

        `inputs` and `outputs` are [N, B, tokens, width], or [1, B, tokens, width] while the N routes still agree.
        """
        middle = inputs @ self.down.T
        if self.ungated < len(self.down):
            weights = gates.weights(inputs.shape[2], self.rank, self.down.dtype)
            middle = middle * (F.pad(weights, (self.ungated, 0), value=1.0) if self.ungated else weights)
        shape = (*middle.shape[:-1], outputs.shape[-1])
        rows = outputs.expand(shape).reshape(-1, shape[-1])
        # In place, a view would make autograd copy the whole gradient.
        add = torch.addmm if middle.requires_grad or len(outputs) < len(middle) else Tensor.addmm_
        return add(rows, middle.flatten(0, 2), self.up).view(shape)


class StackedLora(nn.Module):
    """Particle k adds `scale * B_k A_k` to the layer's weight, with A and B drawn and shaped as in PEFT."""

    def __init__(self, particles: int, rank: int, alpha: float, inputs: int, outputs: int) -> None:
        super().__init__()
        self.scale = alpha / rank
        bound = 1 / math.sqrt(inputs)
        self.lora_A = nn.Parameter(torch.empty(particles, rank, inputs).uniform_(-bound, bound))
        self.lora_B = nn.Parameter(torch.zeros(particles, outputs, rank))

    def pair(self, dtype: torch.dtype, gain: float = 1.0) -> LoraPair:
        down, up = self.lora_A.flatten(0, 1), self.lora_B.mT.flatten(0, 1) * (self.scale * gain)
        return LoraPair(down.to(dtype), up.to(dtype), self.lora_A.shape[1])

    def absorb(self, shared: StackedLora, strength: float) -> None:
        """Become `shared` plus `strength` times itself, at the sum of their ranks."""
        count = len(self.lora_A)
        self.lora_A.data = torch.cat([shared.lora_A.expand(count, -1, -1), self.lora_A], 1)
        self.lora_B.data = torch.cat([shared.lora_B.expand(count, -1, -1), strength * self.lora_B], 2)

    def gram(self) -> Tensor:
        """[K, K] inner products of the updates B_k A_k, from r x r products alone."""
        particles, rank, _ = self.lora_A.shape
        pair = self.pair(torch.float32)
        products = (pair.down @ pair.down.T) * (pair.up @ pair.up.T)
        return products.view(particles, rank, particles, rank).sum((1, 3))
