"""Particles that are whole small networks, each with its own weights and batch-norm statistics."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clip_disco.config.recipe import CnnModel
from clip_disco.data.images import Preprocess
from clip_disco.models.base import NO_HOOKS, Hooks, Particles, in_memory_order
from clip_disco.models.kernels.cuda_graphs import padded, padded_size, side_by_side
from clip_disco.models.kernels.prepared import running_dtype
from clip_disco.models.networks import build_network

PIXELS_PER_PASS = {"cpu": 2**17, "accelerator": 2**22}  # for one network


class CnnParticles(Particles):
    def __init__(self, model: CnnModel, classes: list[str]) -> None:
        preprocess = Preprocess(size=(model.image_size, model.image_size), greyscale=model.greyscale)
        super().__init__(model.particles, classes, preprocess)
        self.networks = nn.ModuleList(build_network(model, len(classes)) for _ in range(self.count))
        self.networks.to(memory_format=torch.channels_last)

    def member_logits(self, images: Tensor, members: Tensor) -> Tensor:
        """Rows are grouped by particle, so each network runs once, on the images that drew it."""
        drawn = members.numpy().ravel()
        order, sizes = drawn.argsort(kind="stable"), np.bincount(drawn, minlength=self.count)
        places = np.empty_like(order)
        if graphs := self.graphs(images):
            # One graph serves all draws whose largest group pads to the same size.
            size = padded_size(int(sizes.max()))
            places[order] = np.arange(len(order)) + np.repeat(
                size * np.arange(self.count) - sizes.cumsum() + sizes, sizes
            )
            rows = np.zeros(self.count * size, np.int64)
            rows[places] = np.arange(len(places)) % len(images)
            groups = images[torch.from_numpy(rows).to(images.device, non_blocking=True)].unflatten(
                0, (self.count, size)
            )
            logits = graphs("groups", lambda groups: self._run(centred_pixels(groups).unbind()), groups)
        else:
            places[order] = np.arange(len(order))
            logits = self._run(centred_pixels(images[torch.from_numpy(order % len(images))]).split(sizes.tolist()))
        return logits[torch.from_numpy(places).to(images.device, non_blocking=True)].unflatten(0, members.shape)

    def leading_logits(self, images: Tensor, count: int, hooks: Hooks) -> Tensor:
        def logits(images: Tensor) -> Tensor:
            return self._run([centred_pixels(images)] * count, hooks).unflatten(0, (count, -1))

        graphs = self.graphs(images, hooks)
        return graphs(count, logits, padded(images))[:, : len(images)] if graphs else logits(images)

    def _run(self, groups: Sequence[Tensor], hooks: Hooks = NO_HOOKS) -> Tensor:
        """The logits of each network in turn, on its own group of images."""
        device = groups[0].device
        dtype, is_fixed = running_dtype(device), self.weights_are_fixed()

        def network(index: int) -> nn.Module:
            trained: Any = self.networks[index]
            return self.once((index, dtype), partial(trained.folded, dtype)) if is_fixed else trained

        tasks = [partial(network(index), group, hooks) for index, group in enumerate(groups) if len(group)]
        return torch.cat(side_by_side(tasks, device))

    def images_per_pass(self, members: int) -> int:
        pixels = PIXELS_PER_PASS["cpu" if self.device.type == "cpu" else "accelerator"]
        return max(1, pixels // math.prod(self.preprocess.size) * self.count // members)

    def gram(self) -> Tensor:
        stacks = (torch.stack(list(map(in_memory_order, group))).flatten(1) for group in self.weight_groups())
        return torch.stack([stack @ stack.T for stack in stacks]).sum(0)

    def weight_groups(self) -> list[list[nn.Parameter]]:
        return [list(group) for group in zip(*(net.parameters() for net in self.networks), strict=True)]

    def own_state(self) -> dict[str, Tensor]:
        return self.state_dict()


def centred_pixels(images: Tensor) -> Tensor:
    """[..., C, H, W] pixels, from -1 to 1 and channels-last."""
    moved = images.movedim(-3, -1)
    # Through a flat tensor: one channel counts as contiguous in either layout, and would be convolved channels-first.
    return (2 * moved.reshape(-1)).sub_(1).view(moved.shape).movedim(-1, -3)
