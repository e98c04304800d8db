"""`clip_disco.protect`: put any classifier behind the views and the noise that its validation accuracy allows."""

import logging
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import nn

from clip_disco.calibration import FEWEST_IMAGES, accuracy_drop, calibrate
from clip_disco.config.reading import Seed, validate
from clip_disco.config.recipe import ViewSettings
from clip_disco.config.study import HeldOutData
from clip_disco.data.batches import Batches
from clip_disco.data.images import Preprocess
from clip_disco.defences.external import ExternalModel, ExternalSettings, preprocess_for
from clip_disco.defences.named import open_model, runs_code
from clip_disco.defences.noise import AddedNoise
from clip_disco.defences.protected import NOISES, Protected, Protection, pattern_answer
from clip_disco.defences.stages import find_stages
from clip_disco.defences.views import Viewed, Views
from clip_disco.errors import DiscoError
from clip_disco.evaluation.held_out import outside_images
from clip_disco.evaluation.images import ArrayBatches, Images, as_validation, labels_of
from clip_disco.hardware import default_device, full_fp32

log = logging.getLogger(__name__)

VIEWS_SHARE = 0.75  # the most that views may spend of the allowed accuracy. Noise gets the rest


class _Options(ExternalSettings):
    noise: Literal["auto", "rnd", "rf"] = "auto"
    drop: Annotated[float, Field(gt=0, lt=1)] = 0.01
    strength: NonNegativeFloat | None = None
    views: ViewSettings | None = ViewSettings()
    classes: list[str] | None = None
    images: PositiveInt = 2000
    seed: Seed = 0


@torch.no_grad()
def protect(model: Any, data: Any, *, device: str | torch.device | None = None, **options: Any) -> Protected:
    """Wrap a callable, or a timm or transformers name, in calibrated views and noise. See docs/protect.md.

    `data` is a source of labelled images, a dictionary of a plan's `data` keys, or arrays of images and labels.
    """
    settings = validate(_Options, options)
    if settings.output == "labels":
        raise DiscoError("protect needs a model that gives scores")
    if settings.views and settings.views.noise:
        raise DiscoError("views.noise: protect adds its own noise, which noise= and strength= choose")
    weight = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    device = torch.device(device or (default_device() if isinstance(model, str) else getattr(weight, "device", "cpu")))
    opened = open_model(model, device)
    if isinstance(opened, nn.Module):
        opened.eval()  # queries must never update batch-norm statistics
    classes = settings.classes or ((own := getattr(opened, "classes", None)) and list(map(str, own)))
    images, classes, preprocess, source = _validation_images(opened, data, settings, classes, device)

    about: dict[str, Any] = {key: getattr(settings, key) for key in ("output", "takes", "is_random")}
    network = ExternalModel(opened, next(images.at(images.in_order(8)))[0], ExternalSettings(**about), classes=classes)
    classes = classes or [str(label) for label in range(network.class_count or 0)]
    if network.class_count != len(classes) or labels_of(images).max() >= len(classes):
        raise DiscoError(f"The model gives {network.class_count} scores, which do not fit the classes. Pass classes=.")
    noisy = NOISES[_noise(settings.noise, opened)](network)
    views, strength = settings.views if "views" in settings.model_fields_set else None, settings.strength
    if strength is None:
        with full_fp32(device):
            views, strength = _calibrated(noisy, images, settings)

    name = None if not isinstance(model, str | Path) or runs_code(str(model)) else str(model)
    record = Protection(
        model=str(Path(name).resolve()) if name and Path(name).is_dir() else name,
        model_settings=ExternalSettings(output=_output(network), takes=settings.takes, is_random=network.is_random),
        pattern_answer=pattern_answer(network, preprocess, device),
        noise=noisy.title(),  # type: ignore[arg-type]
        strength=strength,
        views=views,
        classes=classes,
        preprocess=preprocess,
        data=source,
    )
    return Protected(network, record, device)


def _calibrated(noisy: AddedNoise, images: Images, settings: _Options) -> tuple[ViewSettings | None, float]:
    """The views first, as they give more randomness for their cost, and then the noise's level."""
    if len(images) < FEWEST_IMAGES:
        raise DiscoError(
            f"{len(images)} validation images cannot tell what noise costs. Give {FEWEST_IMAGES}, or a strength=."
        )
    validation, network, views = as_validation(images, settings.seed), noisy.inner, Views.of(settings.views)
    if views:
        views = views.scaled(validation.strongest(Viewed(network, views), network, VIEWS_SHARE * settings.drop).level)
    clean = validation.margins(network)

    def drop_at(level: float) -> float:
        return accuracy_drop(clean, validation.margins(Viewed(noisy.with_strength(level), views)))

    found = calibrate(drop_at, settings.drop, *noisy.strengths)
    message = "Shifts of up to %.1f%% and noise of %.3g cost %.2f points on %d validation images"
    log.info(message, 100 * views.shift, found.level, 100 * found.drop, len(images))
    return views.settings(), found.level


def _output(network: ExternalModel) -> Any:
    return "probabilities" if network.takes_log else "logits"


def _noise(wanted: str, model: Any) -> str:
    """Noise on the features holds better than on the pixels, so it is taken where the network can be reached."""
    try:
        find_stages(model)
    except DiscoError:
        return "rnd" if wanted == "auto" else wanted
    return "rf" if wanted == "auto" else wanted


def _validation_images(
    model: Any, data: Any, settings: _Options, classes: list[str] | None, device: torch.device
) -> tuple[Images, list[str] | None, Preprocess, HeldOutData]:
    if isinstance(data, tuple):
        pixels, labels = data
        arrays = ArrayBatches(pixels[: settings.images], labels[: settings.images], device)
        channels, *size = arrays.pixels.shape[1:]
        if channels not in (1, 3):
            raise DiscoError(f"Expected images of shape [B, 1 or 3, H, W], got {list(arrays.pixels.shape)}")
        own, plain = getattr(model, "preprocess", None), Preprocess(size=size, greyscale=channels == 1)  # type: ignore[arg-type]
        return (
            arrays,
            classes,
            own if isinstance(own, Preprocess) and own.shape == plain.shape else plain,
            HeldOutData(),
        )
    keys = {"split": "validation"} | (data if isinstance(data, dict) else {"source": str(data)})
    wanted, preprocess = validate(HeldOutData, keys), preprocess_for(model, settings)
    files, classes = outside_images(wanted, classes)
    # Images that were all for calibrating leave none to attack, so they are not recorded.
    if wanted.split != "validation":
        wanted = HeldOutData()
    elif wanted.source and (path := Path(wanted.source).expanduser()).exists():
        wanted = wanted.model_copy(update={"source": str(path.resolve())})
    return Batches(files.first(settings.images), preprocess, device, keep=True), classes, preprocess, wanted
