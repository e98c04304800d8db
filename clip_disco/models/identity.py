"""A loaded backbone, and what a set records about it in place of the weights."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from pydantic import PositiveInt
from torch import nn

from clip_disco.config.reading import Settings
from clip_disco.data.images import Preprocess
from clip_disco.errors import DiscoError
from clip_disco.models.tower import Tower

LOCAL, HUB = "local-dir:", "hf-hub:"
LOCAL_WEIGHTS = "open_clip_model.safetensors"


class BackboneIdentity(Settings):
    weights: str  # SHA-256 over the image tower's parameters
    activation: str
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    tower_parameters: int
    checkpoint_parameters: int

    def check_same(self, found: BackboneIdentity) -> None:
        if found.activation != self.activation:
            raise DiscoError(
                f"The set was trained with the activation {self.activation}, but this backbone has {found.activation}"
            )
        if found.weights != self.weights:
            raise DiscoError(
                f"The set was trained on a backbone with the fingerprint {self.weights[:12]}, "
                f"but this backbone's weights have {found.weights[:12]}"
            )


class PlainLayout(Settings):
    """What a plain CLIP ViT's file of weights does not say about it."""

    heads: PositiveInt
    grid: tuple[PositiveInt, PositiveInt]
    repository: str | None  # on the Hub, unless the recipe names a file or a folder


@dataclass(frozen=True)
class Backbone:
    name: str
    clip: Any  # both towers, where open_clip has loaded them
    tower: Tower
    preprocess: Preprocess
    identity: BackboneIdentity
    repository: str | None = None


def fingerprint(visual: nn.Module) -> str:
    """From the values alone, so that it survives open_clip renaming or reordering its layers."""
    with ThreadPoolExecutor() as threads:
        digests = threads.map(
            lambda weight: hashlib.sha256(weight.contiguous().numpy().data).digest(), visual.parameters()
        )
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
