"""Particles that are LoRA adapters on one frozen OpenCLIP image tower."""

import copy
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clip_disco.answers import Model
from clip_disco.config.recipe import AdapterModel, Precision
from clip_disco.models.base import NO_HOOKS, Hooks, Particles
from clip_disco.models.gates import Gates, fixed_gates
from clip_disco.models.head import Head
from clip_disco.models.identity import Backbone
from clip_disco.models.kernels.cuda_graphs import padded
from clip_disco.models.kernels.prepared import running_dtype
from clip_disco.models.lora import LoraPair, StackedLora
from clip_disco.models.tower import Route

ROWS_PER_PASS = {"cpu": 64, "accelerator": 512}


class AdapterParticles(Particles):
    """A hardened set has one more adapter, `shared`, which learns the task and acts on every route.

    Its particles learn only to resist attacks, and are scaled by `strength`. At 0 the set is unhardened.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, backbone: Backbone, model: AdapterModel, classes: list[str], head: Head, has_shared: bool = False
    ) -> None:
        super().__init__(model.particles, classes, backbone.preprocess)
        self.identity, self.repository = backbone.identity, backbone.repository
        self.tower = backbone.tower
        self.head = head
        self.register_buffer("mean", torch.tensor(self.identity.mean)[:, None, None])
        self.register_buffer("std", torch.tensor(self.identity.std)[:, None, None])
        lora, depth = model.lora, len(self.tower.blocks)
        layers = {name: widths for target in lora.targets for name, widths in self.tower.layers(target).items()}
        blocks = [str(block) for block in range(depth - (lora.last_blocks or depth), depth)]

        def stacked(count: int) -> nn.ModuleDict:
            return nn.ModuleDict(
                {name: StackedLora(count, lora.rank, lora.alpha, *size) for name, size in layers.items()}
            )

        self.adapters: Any = nn.ModuleDict({block: stacked(self.count) for block in blocks})
        self.shared: Any = nn.ModuleDict({block: stacked(1) for block in blocks if has_shared})
        self.has_shared = has_shared

    def scaled(self, strength: float) -> Self:
        if not self.has_shared or strength == self.strength:
            return self
        other = copy.copy(self)
        other.strength, other._prepared = strength, type(self._prepared)()
        return other

    def train(self, mode: bool = True) -> Self:
        if mode != self.training:
            self.forget()
        self.training = mode  # the tower stays in eval mode: no patch dropout, no batch-norm updates
        return self

    def member_logits(self, images: Tensor, members: Tensor) -> Tensor:
        if graphs := self.graphs(images):
            return graphs("members", self._chosen_logits, padded(images), padded(members, 1))[:, : len(images)]
        return self._chosen_logits(images, members.to(images.device))

    def leading_logits(self, images: Tensor, count: int, hooks: Hooks) -> Tensor:
        members = torch.arange(count, device=images.device)[:, None].expand(-1, len(images))
        return (
            self.member_logits(images, members)
            if self.graphs(images, hooks)
            else self._chosen_logits(images, members, hooks)
        )

    def _chosen_logits(self, images: Tensor, members: Tensor, hooks: Hooks = NO_HOOKS) -> Tensor:
        return self.gated_logits(images, fixed_gates(F.one_hot(members, self.count)), hooks)

    def gated_logits(self, images: Tensor, gates: Gates, hooks: Hooks = NO_HOOKS) -> Tensor:
        return self.head(self.embeddings(images, gates, hooks))

    def embeddings(self, images: Tensor, gates: Gates, hooks: Hooks = NO_HOOKS) -> Tensor:
        """[N, B, width], in one pass."""
        dtype = running_dtype(images.device)

        def pairs() -> dict[int, dict[str, LoraPair]]:
            return {
                int(block): {name: self._pair(block, name, dtype) for name in layers}
                for block, layers in self.adapters.items()
            }

        return self._embed(
            images, Route(self.once(dtype, pairs) if self.weights_are_fixed() else pairs(), gates, hooks)
        )

    def _pair(self, block: str, layer: str, dtype: torch.dtype) -> LoraPair:
        own, gain = self.adapters[block][layer], self.tower.gain(layer)
        if not self.has_shared:
            return own.pair(dtype, gain)
        if not self.strength:
            shared = self.shared[block][layer].pair(dtype, gain)
            return replace(shared, ungated=shared.rank)
        # If hardening trained it too, strength 0 would be less accurate, and would understate what hardening costs.
        with torch.no_grad():
            shared = self.shared[block][layer].pair(dtype, gain)
        return own.pair(dtype, gain * self.strength).after(replace(shared, down=shared.down.detach()))

    def public_model(self, precision: Precision, hooks: Hooks = NO_HOOKS) -> Model:
        """The backbone without adapters. The head is the zero-shot one, or a trained one given away."""

        def logits(images: Tensor) -> Tensor:
            return self.head(self._embed(images, Route({}, fixed_gates(images.new_zeros(1, len(images), 0)), hooks)))

        return lambda images: self.in_passes(logits, images, 1, precision)[0]

    def _embed(self, images: Tensor, route: Route) -> Tensor:
        return self.tower((images - self.mean).div_(self.std), route)

    def images_per_pass(self, members: int) -> int:
        return max(1, ROWS_PER_PASS["cpu" if self.device.type == "cpu" else "accelerator"] // members)

    def gram(self) -> Tensor:
        # On the products B A: factors are not unique, so distances between them mean nothing.
        return torch.stack([lora.gram() for layers in self.adapters.values() for lora in layers.values()]).sum(0)

    def weight_groups(self) -> list[list[nn.Parameter]]:
        return [[weight] for weight in self.adapters.parameters()]

    def own_state(self) -> dict[str, Tensor]:
        return (
            self.adapters.state_dict(prefix="adapters.")
            | self.head.state_dict(prefix="head.")
            | self.shared.state_dict(prefix="shared.")
        )
