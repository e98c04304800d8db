"""What adapters need from a frozen image tower."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clip_disco.particles.base import NO_TAPS, Taps
from clip_disco.particles.gates import Gates

ATTENTION_INPUTS = ("q", "k", "v")
CONVOLUTION_ROWS = 600  # in bf16, a convolution over fewer rows does not repay reordering its weights


@dataclass(frozen=True)
class Route:
    """The adapters of one pass, keyed by block and then by layer, and their gates."""

    adapters: Mapping[int, Any]
    gates: Gates
    taps: Taps = NO_TAPS

    def adapt(self, block: int, layer: str, inputs: Tensor, outputs: Tensor) -> Tensor:
        if not self.adapts(block, layer):
            return outputs
        return self.adapters[block][layer](inputs, outputs, self.gates)

    def adapts(self, block: int, layer: str) -> bool:
        return layer in self.adapters.get(block, ())

    def enter(self, tokens: Tensor, is_last: bool) -> Tensor:
        """The [1 or N, B, ...] tokens that enter a block, as the taps leave them."""
        if self.taps.every_stage:
            tokens = self.taps.every_stage(self.spread(tokens))
        if is_last and self.taps.last_stage:
            tokens = self.taps.last_stage(self.spread(tokens))
        return tokens

    def spread(self, tokens: Tensor) -> Tensor:
        """[1 or N, B, ...] -> [N, B, ...]."""
        return tokens.expand(self.gates.routes, *tokens.shape[1:])


class Tower(nn.Module, ABC):
    def __init__(self, visual: Any) -> None:
        super().__init__()
        self.visual: Any = visual

    @property
    @abstractmethod
    def blocks(self) -> Any:
        """The transformer blocks, first to last."""

    @abstractmethod
    def layers(self, target: str) -> dict[str, tuple[int, int]]:
        """The layers of a block that `target` stands for, with their input and output widths."""

    @abstractmethod
    def location(self, block: int, layer: str) -> tuple[str, int | None]:
        """The layer's module or parameter in the open_clip tower and, where q, k and v are fused, its third."""

    @abstractmethod
    def forward(self, normalised: Tensor, route: Route) -> Tensor:
        """[B, C, H, W] -> [N, B, width] embeddings. Blocks before the first adapter run once."""

    def activation(self) -> str:
        """The class of the MLP's activation: the weights alone do not tell GELU from QuickGELU."""
        mlp = self.blocks[0].mlp
        return type(mlp.gelu if hasattr(mlp, "gelu") else mlp.act).__name__

    def in_bf16(self) -> Self:
        """A copy with the weights that autocast would round on every pass rounded once."""
        rounded: dict[int, Any] = {id(weight): weight for weight in self.parameters()}
        for module in self.modules():
            for name, weight in module.named_parameters(recurse=False):
                if isinstance(module, nn.Linear | nn.Conv2d) or name.startswith("in_proj"):
                    rounded[id(weight)] = nn.Parameter(weight.to(torch.bfloat16), requires_grad=False)
        return copy.deepcopy(self, rounded)


def frozen_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, on a CPU as a 1x1 convolution: that runs in oneDNN, which in fp32 can be twice as fast."""
    few_bf16_rows = torch.is_autocast_enabled("cpu") and inputs.shape[:-1].numel() < CONVOLUTION_ROWS
    if inputs.device.type != "cpu" or few_bf16_rows:
        return F.linear(inputs, weight, bias)
    channels_last = inputs.reshape(1, -1, 1, inputs.shape[-1]).permute(0, 3, 1, 2)
    outputs = F.conv2d(channels_last, weight[:, :, None, None], bias)
    return outputs.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)
