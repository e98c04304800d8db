"""What adapters need from a frozen image tower."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from clip_disco.models.base import NO_HOOKS, Hooks
from clip_disco.models.gates import Gates
from clip_disco.models.kernels.prepared import Prepares
from clip_disco.models.lora import LoraPair

ATTENTION_INPUTS = ("q", "k", "v")


@dataclass(frozen=True)
class Route:
    """The adapters of one pass, keyed by block and then by layer, and their gates."""

    adapters: Mapping[int, Mapping[str, LoraPair]]
    gates: Gates
    hooks: Hooks = NO_HOOKS

    def adapt(self, block: int, layer: str, inputs: Tensor, outputs: Tensor) -> Tensor:
        if not self.adapts(block, layer):
            return outputs
        return self.adapters[block][layer].add_to(inputs, outputs, self.gates)

    def adapts(self, block: int, layer: str) -> bool:
        return layer in self.adapters.get(block, ())

    def trains(self, block: int, layer: str) -> bool:
        return self.adapts(block, layer) and self.adapters[block][layer].down.requires_grad

    def enter(self, tokens: Tensor, is_last: bool) -> Tensor:
        """The [1 or N, B, ...] tokens that enter a block, as the hooks leave them."""
        if self.hooks.every_stage:
            tokens = self.hooks.every_stage(self.broadcast(tokens))
        if is_last and self.hooks.last_stage:
            tokens = self.hooks.last_stage(self.broadcast(tokens))
        return tokens

    def broadcast(self, tokens: Tensor) -> Tensor:
        """[1 or N, B, ...] -> [N, B, ...]."""
        return tokens.expand(self.gates.routes, *tokens.shape[1:])


class Tower(Prepares, ABC):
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

    def gain(self, layer: str) -> float:
        """The factor that this tower has folded into the layer's weights, and that an adapter's must share."""
        return 1.0
