"""The interface that training, routing and scoring share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from clip_disco.answers import Model
from clip_disco.config.recipe import Precision
from clip_disco.data.images import Preprocess
from clip_disco.fingerprints import digest
from clip_disco.hardware import full_fp32
from clip_disco.models.gates import Gates
from clip_disco.models.kernels.cuda_graphs import CudaGraphs
from clip_disco.models.kernels.prepared import Prepares, running_dtype

# Sees the features of some particles partway through a pass, and returns them for the pass to go on with.
Hook = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Hooks:
    last_stage: Hook | None = None  # at the input of the last block or convolutions, as [particles, B, ...]
    every_stage: Hook | None = None  # at the input of each block, ResNet stage or hidden convolution


NO_HOOKS = Hooks()


class Particles(Prepares, ABC):
    """K classifiers of [0, 1] pixels. Route and precision are arguments of a pass, never state.

    In eval mode, passes that need no gradient of the weights use copies of them in a faster form.
    """

    has_shared = False  # whether the task is learnt apart from the hardening, which `scaled` can then turn down
    strength = 1.0
    folder: Path | None = None  # of the set that they were loaded from

    def __init__(self, count: int, classes: list[str], preprocess: Preprocess) -> None:
        super().__init__()
        self.count, self.classes, self.preprocess = count, classes, preprocess

    @property
    def device(self) -> torch.device:
        return self.once("device", lambda: next(self.parameters()).device)

    def train(self, mode: bool = True) -> Self:
        if mode != self.training:
            self.forget()
        return super().train(mode)

    def scaled(self, strength: float) -> Self:
        """With the same weights, and so much of their hardening."""
        return self

    def forward(self, images: Tensor, members: Tensor, precision: Precision = "fp32") -> Tensor:
        """[N, B, classes] fp32 logits: entry (n, b) is the answer of particle `members[n, b]` to image b."""
        routes = iter(members.cpu().split(self._pass_size(images, len(members)), dim=1))
        return self.in_passes(lambda part: self.member_logits(part, next(routes)), images, len(members), precision)

    def all_logits(
        self, images: Tensor, precision: Precision = "fp32", hooks: Hooks = NO_HOOKS, first: int | None = None
    ) -> Tensor:
        """[K, B, classes], or those of the `first` so many particles."""
        count = first or self.count
        return self.in_passes(lambda part: self.leading_logits(part, count, hooks), images, count, precision)

    def in_passes(self, logits: Model, images: Tensor, routes: int, precision: Precision) -> Tensor:
        """Join the [routes, B, classes] `logits` of consecutive parts of `images`, computed at `precision`."""
        if not len(images):
            return images.new_zeros(routes, 0, len(self.classes))
        if not self.training:
            self.notice_changes()
        # A CUDA graph must not refer to the casts that autocast would cache, and then free.
        rounding = torch.autocast(images.device.type, torch.bfloat16, precision == "bf16", cache_enabled=False)
        with rounding, full_fp32(images.device):
            parts = [logits(part) for part in images.split(self._pass_size(images, routes))]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def _pass_size(self, images: Tensor, routes: int) -> int:
        return max(1, len(images)) if self.training else self.images_per_pass(routes)

    def weights_are_fixed(self) -> bool:
        if self.training or not torch.is_grad_enabled():
            return not self.training
        return not any(weight.requires_grad for weight in self.once("weights", lambda: list(self.parameters())))

    def graphs(self, images: Tensor, hooks: Hooks = NO_HOOKS) -> CudaGraphs | None:
        """Where a pass over `images` can come from a CUDA graph."""
        differentiates = images.requires_grad and torch.is_grad_enabled()
        if not images.is_cuda or differentiates or hooks != NO_HOOKS or not self.weights_are_fixed():
            return None
        return self.once(("graphs", running_dtype(images.device)), lambda: CudaGraphs(images.device))

    def gated_logits(self, images: Tensor, gates: Gates, hooks: Hooks = NO_HOOKS) -> Tensor:
        """One pass of [N, B, classes] logits, with the particles mixed inside the network."""
        raise TypeError("Separate networks cannot be mixed in one pass")

    def public_model(self, precision: Precision, hooks: Hooks = NO_HOOKS) -> Model | None:
        """What an opponent can build without the trained weights, if anything, as a differentiable function."""
        return None

    @abstractmethod
    def member_logits(self, images: Tensor, members: Tensor) -> Tensor:
        """One pass of `forward`, under its autocast. `members` is on the CPU."""

    @abstractmethod
    def leading_logits(self, images: Tensor, count: int, hooks: Hooks) -> Tensor:
        """One pass of `all_logits`, under its autocast."""

    @abstractmethod
    def images_per_pass(self, members: int) -> int:
        """How many images to run at once outside training, to bound memory and stay in cache."""

    @abstractmethod
    def gram(self) -> Tensor:
        """[K, K] inner products of the particles' weights, differentiable."""

    @abstractmethod
    def weight_groups(self) -> list[list[nn.Parameter]]:
        """The weights that differ between particles. Each group, flattened and joined, views as [K, -1]."""

    @abstractmethod
    def own_state(self) -> dict[str, Tensor]:
        """The live tensors that a saved set holds: everything but a frozen backbone."""

    def fingerprint(self) -> str:
        """Changes with the weights and the backbone."""
        return digest(getattr(self, "identity", None), self.strength, *self.own_state().values())

    @torch.no_grad()
    def load_own_state(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.own_state().items():
            tensor.copy_(state[name])
        self.forget()


def in_memory_order(weight: Tensor) -> Tensor:
    """A view that is contiguous if `weight` is a channels-last kernel, so that stacking many is one plain copy."""
    return weight.movedim(1, -1) if weight.ndim == 4 else weight


def fp32_linear(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A last layer in fp32 under any autocast: bf16 logits are coarse enough to tie and to stall attacks."""
    with torch.autocast(features.device.type, enabled=False):
        return nn.functional.linear(features.float(), weight, bias)
