"""The classifier on top of the image embedding, shared by all particles."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clip_disco.models.base import fp32_linear


class Head(nn.Module):
    """Logits are `scale` times the product of `weight` with the unit-length embedding."""

    scale: Tensor

    def __init__(self, weight: Tensor, scale: float, trainable: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=trainable)
        self.register_buffer("scale", torch.tensor(scale))

    def forward(self, embeddings: Tensor, learns: bool = True) -> Tensor:
        weight = self.weight if learns else self.weight.detach()
        return self.scale * fp32_linear(F.normalize(embeddings.float(), dim=-1), weight, None)
