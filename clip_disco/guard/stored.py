"""What is fitted for serving a set, in a file beside it. docs/guard.md describes the format."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import safetensors.torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from safetensors import SafetensorError, safe_open

from clip_disco.config.reading import Settings
from clip_disco.errors import DiscoError
from clip_disco.files import write_atomically
from clip_disco.guard.features import Features
from clip_disco.guard.likeness import Likeness
from clip_disco.loading import saved_digest
from clip_disco.store import GUARD

FORMAT_VERSION = 1
TENSORS = ("mean", "whitening", "references", "traffic")


@dataclass(frozen=True)
class Fitted:
    likeness: Likeness
    temperature: float  # that the logits are divided by


class _Record(Settings):
    set: str
    stages: NonNegativeInt
    common: float
    slope: NonNegativeFloat
    ceiling: Annotated[float, Field(le=1)]
    temperature: PositiveFloat


def save_fitted(folder: Path, fitted: Fitted) -> None:
    likeness = fitted.likeness
    record = _Record(
        set=saved_digest(folder),
        stages=likeness.features.stages,
        common=likeness.common,
        slope=likeness.slope,
        ceiling=likeness.ceiling,
        temperature=fitted.temperature,
    )
    metadata = {"format_version": str(FORMAT_VERSION), "record": record.model_dump_json()}
    write_atomically(
        {folder / GUARD: safetensors.torch.save({name: getattr(likeness, name) for name in TENSORS}, metadata)}
    )


def read_fitted(folder: Path) -> Fitted | None:
    """None for a set that was saved without it."""
    if not (path := folder / GUARD).exists():
        return None
    remedy = f"Fit it again with `clip-disco guard {folder}`."
    try:
        with safe_open(path, "pt") as file:
            if (version := file.metadata()["format_version"]) == str(FORMAT_VERSION):
                record = _Record.model_validate_json(file.metadata()["record"])
                mean, whitening, references, traffic = map(file.get_tensor, TENSORS)
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise DiscoError(f"{path} is damaged: {error!r:.200}. {remedy}") from None
    if version != str(FORMAT_VERSION):
        raise DiscoError(f"{path} has format version {version:.20}; this release reads {FORMAT_VERSION}. Upgrade it.")
    shapes = [(*mean.shape, *descriptors.shape[1:]) for descriptors in (references, traffic)]
    is_finite = all(tensor.isfinite().all() for tensor in (mean, whitening, references, traffic))
    if shapes != [whitening.shape] * 2 or whitening.ndim != 2 or not is_finite:
        raise DiscoError(f"{path} is damaged: its tensors do not fit together. {remedy}")
    if record.set != saved_digest(folder):
        raise DiscoError(f"{path} was fitted before the set last changed. {remedy}")
    likeness = Likeness(
        Features(record.stages), mean, whitening, references, traffic, record.common, record.slope, record.ceiling
    )
    return Fitted(likeness, record.temperature)
