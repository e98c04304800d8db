"""Particles that are whole small networks, each with its own weights and batch-norm statistics."""

import math

import torch
from torch import Tensor, nn

from clip_disco.config.recipe import CnnModel
from clip_disco.data.images import Preprocess
from clip_disco.particles.base import Particles, Taps
from clip_disco.particles.networks import build_network

PIXELS_PER_PASS = {"cpu": 2**17, "accelerator": 2**22}  # for one network


class CnnParticles(Particles):
    def __init__(self, model: CnnModel, classes: list[str]) -> None:
        preprocess = Preprocess(size=(model.image_size, model.image_size), greyscale=model.greyscale)
        super().__init__(model.particles, classes, preprocess)
        self.networks = nn.ModuleList(build_network(model, len(classes)) for _ in range(self.count))
        self.networks.to(memory_format=torch.channels_last)

    def member_logits(self, images: Tensor, members: Tensor, taps: Taps) -> Tensor:
        """Rows are grouped by particle, so each network runs once, on the images that drew it."""
        centred = (2 * images - 1).contiguous(memory_format=torch.channels_last)
        order = members.flatten().argsort(stable=True)
        groups = (order % len(images)).split(members.flatten().bincount(minlength=self.count).tolist())
        logits = [net(centred[rows], taps) for net, rows in zip(self.networks, groups, strict=True) if len(rows)]
        return torch.cat(logits)[order.argsort()].unflatten(0, members.shape)

    def images_per_pass(self, members: int) -> int:
        pixels = PIXELS_PER_PASS["cpu" if self.device.type == "cpu" else "accelerator"]
        return max(1, pixels // math.prod(self.preprocess.size) * self.count // members)

    def gram(self) -> Tensor:
        stacks = (torch.stack(list(group)).flatten(1) for group in self.weight_groups())
        return torch.stack([stack @ stack.T for stack in stacks]).sum(0)

    def weight_groups(self) -> list[list[nn.Parameter]]:
        return [list(group) for group in zip(*(net.parameters() for net in self.networks), strict=True)]

    def own_state(self) -> dict[str, Tensor]:
        return self.state_dict()
