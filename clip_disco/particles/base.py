"""The interface that training, routing and scoring share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from clip_disco.answers import Model
from clip_disco.config.recipe import Precision
from clip_disco.data.images import Preprocess
from clip_disco.particles.gates import Gates

# Sees the features of some particles partway through a pass, and returns them for the pass to go on with.
Tap = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Taps:
    last_stage: Tap | None = None  # at the input of the last block or convolutions, as [particles, B, ...]
    every_stage: Tap | None = None  # at the input of each block, ResNet stage or plain convolution


NO_TAPS = Taps()


class Particles(nn.Module, ABC):
    """K classifiers of [0, 1] pixels. Route and precision are arguments of a pass, never state."""

    def __init__(self, count: int, classes: list[str], preprocess: Preprocess) -> None:
        super().__init__()
        self.count, self.classes, self.preprocess = count, classes, preprocess

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, images: Tensor, members: Tensor, precision: Precision = "fp32", taps: Taps = NO_TAPS) -> Tensor:
        """[N, B, classes] fp32 logits: entry (n, b) is the answer of particle `members[n, b]` to image b."""
        routes = iter(members.to(images.device).split(self._pass_size(images, len(members)), dim=1))
        return self.in_passes(
            lambda part: self.member_logits(part, next(routes), taps), images, len(members), precision
        )

    def in_passes(self, logits: Model, images: Tensor, routes: int, precision: Precision) -> Tensor:
        """Join the [routes, B, classes] `logits` of consecutive parts of `images`, computed at `precision`."""
        if not len(images):
            return images.new_zeros(routes, 0, len(self.classes))
        with torch.autocast(images.device.type, torch.bfloat16, enabled=precision == "bf16"):
            return torch.cat([logits(part) for part in images.split(self._pass_size(images, routes))], dim=1)

    def _pass_size(self, images: Tensor, routes: int) -> int:
        return max(1, len(images)) if self.training else self.images_per_pass(routes)

    def all_logits(self, images: Tensor, precision: Precision = "fp32", taps: Taps = NO_TAPS) -> Tensor:
        """[K, B, classes]."""
        return self(images, everyone(self.count, len(images)), precision, taps)

    def prepare(self, precision: Precision) -> None:
        """Do once whatever makes later passes at `precision` faster. Results do not depend on it."""

    def gated_logits(self, images: Tensor, gates: Gates) -> Tensor:
        """One pass of [N, B, classes] logits, with the particles mixed inside the network."""
        raise TypeError("Separate networks cannot be mixed in one pass")

    def public_model(self, precision: Precision) -> Model | None:
        """What an opponent can build without the trained weights, if anything, as a differentiable function."""
        return None

    @abstractmethod
    def member_logits(self, images: Tensor, members: Tensor, taps: Taps) -> Tensor:
        """One pass of `forward`, under its autocast."""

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

    @torch.no_grad()
    def load_own_state(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.own_state().items():
            tensor.copy_(state[name])


def everyone(particles: int, images: int) -> Tensor:
    """The route that sends each image to the first `particles` particles."""
    return torch.arange(particles)[:, None].expand(-1, images)


def fp32_linear(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A last layer in fp32 under any autocast: bf16 logits are coarse enough to tie and to stall attacks."""
    with torch.autocast(features.device.type, enabled=False):
        return nn.functional.linear(features.float(), weight, bias)
