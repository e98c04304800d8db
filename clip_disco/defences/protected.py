"""A classifier that its owner already had, behind calibrated views and noise. docs/protect.md describes its file."""

from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from clip_disco.config.reading import Settings
from clip_disco.config.recipe import ViewSettings
from clip_disco.config.study import HeldOutData
from clip_disco.data.images import Preprocess
from clip_disco.defences.base import Defence
from clip_disco.defences.draws import refuse_recording
from clip_disco.defences.external import ExternalSettings
from clip_disco.defences.inputs import as_pixels
from clip_disco.defences.noise import AddedNoise, FeatureNoise, InputNoise
from clip_disco.defences.views import Viewed, Views
from clip_disco.errors import DiscoError
from clip_disco.files import new_folder
from clip_disco.models.base import Hook

NOISES: dict[str, type[AddedNoise]] = {kind.name: kind for kind in (InputNoise, FeatureNoise)}
PROTECTION = "protected.json"
FORMAT_VERSION = 2  # version 1 lacks `views`


class Protection(Settings):
    """All that is saved. The weights stay where they are, and are recognised by their answers to a test pattern."""

    format_version: int = FORMAT_VERSION
    model: str | None  # a timm or transformers name; code is never named in a file
    model_settings: ExternalSettings
    pattern_answer: list[float]
    noise: Literal["rnd", "rf"]
    strength: NonNegativeFloat
    views: ViewSettings | None = None
    classes: list[str]
    preprocess: Preprocess
    data: HeldOutData


def pattern_answer(model: Defence, preprocess: Preprocess, device: torch.device) -> list[float]:
    ramp = torch.arange(torch.Size(preprocess.shape).numel(), device=device).view(1, *preprocess.shape)
    with torch.no_grad():
        return model((ramp * 7 % 255) / 255)[0].clamp_min(-1e4).tolist()


class Protected(Defence):
    folder: Path | None = None  # where it was loaded from

    def __init__(self, network: Defence, record: Protection, device: torch.device) -> None:
        super().__init__(inner := Viewed(NOISES[record.noise](network, record.strength), Views.of(record.views)))
        self.record, self.classes, self.preprocess, self.data = record, record.classes, record.preprocess, record.data
        self.noise, self.is_random, self._device = inner.noise, inner.is_random, device

    def forward(self, images: Any) -> Tensor:
        refuse_recording()
        return self.inner(self.checked(images))

    def checked(self, images: Any) -> Tensor:
        return as_pixels(images, self.preprocess).to(self._device, torch.float32)

    def answers(self, images: Tensor, repeats: int) -> Tensor:
        return self.inner.answers(images, repeats)

    def observed(self, images: Tensor, hook: Hook) -> Tensor:
        return self.inner.observed(images, hook)

    def save(self, folder: str | Path) -> Path:
        """Into a new or an empty folder."""
        if self.network.is_random:
            raise DiscoError("A model that is random by itself cannot be recognised again, so it cannot be saved")
        with new_folder(path := Path(folder).expanduser()) as staging:
            (staging / PROTECTION).write_text(self.record.model_dump_json(indent=1), encoding="utf-8")
        return path
