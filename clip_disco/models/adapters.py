"""Particles that are LoRA adapters on one frozen OpenCLIP image tower."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clip_disco.answers import Model
from clip_disco.config.recipe import AdapterModel, Precision
from clip_disco.models.backbone import Backbone
from clip_disco.models.base import NO_HOOKS, Hooks, Particles
from clip_disco.models.gates import Gates, fixed_gates
from clip_disco.models.head import Head
from clip_disco.models.kernels.cuda_graphs import padded
from clip_disco.models.kernels.prepared import running_dtype
from clip_disco.models.lora import LoraPair, StackedLora
from clip_disco.models.tower import Route

ROWS_PER_PASS = {"cpu": 64, "accelerator": 512}


class AdapterParticles(Particles):
    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone, model: AdapterModel, classes: list[str], head: Head) -> None:
        super().__init__(model.particles, classes, backbone.preprocess)
        self.identity = backbone.identity
        self.tower = backbone.tower
        self.head = head
        self.register_buffer("mean", torch.tensor(self.identity.mean)[:, None, None])
        self.register_buffer("std", torch.tensor(self.identity.std)[:, None, None])
        lora, depth = model.lora, len(self.tower.blocks)
        layers = {name: widths for target in lora.targets for name, widths in self.tower.layers(target).items()}
        self.adapters: Any = nn.ModuleDict()
        for block in range(depth - (lora.last_blocks or depth), depth):
            self.adapters[str(block)] = nn.ModuleDict(
                {name: StackedLora(self.count, lora.rank, lora.alpha, *widths) for name, widths in layers.items()}
            )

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
        dtype = running_dtype(images.device)

        def pairs() -> dict[int, dict[str, LoraPair]]:
            return {
                int(block): {name: lora.pair(dtype, self.tower.gain(name)) for name, lora in layers.items()}
                for block, layers in self.adapters.items()
            }

        return self._logits(
            images, Route(self.once(dtype, pairs) if self.weights_are_fixed() else pairs(), gates, hooks)
        )

    def public_model(self, precision: Precision, hooks: Hooks = NO_HOOKS) -> Model:
        """The backbone without adapters. The head is the zero-shot one, or a trained one given away."""

        def logits(images: Tensor) -> Tensor:
            return self._logits(images, Route({}, fixed_gates(images.new_zeros(1, len(images), 0)), hooks))

        return lambda images: self.in_passes(logits, images, 1, precision)[0]

    def _logits(self, images: Tensor, route: Route) -> Tensor:
        return self.head(self.tower((images - self.mean).div_(self.std), route))

    def images_per_pass(self, members: int) -> int:
        return max(1, ROWS_PER_PASS["cpu" if self.device.type == "cpu" else "accelerator"] // members)

    def gram(self) -> Tensor:
        # On the products B A: factors are not unique, so distances between them mean nothing.
        return torch.stack([lora.gram() for layers in self.adapters.values() for lora in layers.values()]).sum(0)

    def weight_groups(self) -> list[list[nn.Parameter]]:
        return [[weight] for weight in self.adapters.parameters()]

    def own_state(self) -> dict[str, Tensor]:
        return self.adapters.state_dict(prefix="adapters.") | self.head.state_dict(prefix="head.")
