"""A loaded set that reveals no more than its answer format allows."""

import logging
from collections.abc import Sequence
from typing import NotRequired, TypedDict

import torch
from torch import Tensor

from clip_disco.answers import in_groups, reveal
from clip_disco.config.use import Answering
from clip_disco.data.images import to_unit_range
from clip_disco.errors import DiscoError
from clip_disco.guard.stored import read_fitted
from clip_disco.hardware import default_device, resolve_precision
from clip_disco.loading import load

log = logging.getLogger(__name__)


class Score(TypedDict):
    label: str
    index: int  # in the set's class list, where two classes may share a name
    probability: float


class Prediction(TypedDict):
    label: str | None  # None where it is unsure
    index: int | None
    unsure: NotRequired[bool]  # with `min_confidence`
    scores: NotRequired[list[Score]]  # the likeliest first


class Predictor:
    def __init__(self, location: str, settings: Answering, seed: int | None = None, model: str | None = None) -> None:
        device = default_device()
        precision = resolve_precision(settings.precision, device)
        self.model = load(
            location,
            device=device,
            precision=precision,
            seed=seed,
            router=settings.router,
            pretrained=settings.pretrained,
            model=model,
        )
        self.settings, self.preprocess, self.classes = settings, self.model.preprocess, self.model.classes
        try:
            fitted = read_fitted(self.model.folder)
        except DiscoError as error:  # a server that needs the guard will refuse to start
            log.warning("The probabilities are not calibrated. %s", error)
            fitted = None
        if fitted and settings.router:
            log.warning("The guard and the confidence were fitted for the set's own router, and may suit no other")
        if settings.min_confidence and not fitted:
            log.warning("min_confidence applies to uncalibrated probabilities. `clip-disco guard` calibrates them.")
        self.temperature = fitted.temperature if fitted else 1.0

    @torch.inference_mode()
    def __call__(self, pixels: Sequence[Tensor], draws: int = 1) -> list[Prediction]:
        """From the mean logits of so many fresh draws for each of the uint8 images."""
        images = self.model.checked(to_unit_range(torch.stack(list(pixels))))
        groups = in_groups(lambda repeats: self.model.answers(images, repeats), draws)
        return self.shown(torch.stack([group.sum(0) for group in groups]).sum(0) / draws)

    def shown(self, logits: Tensor) -> list[Prediction]:
        logits, answer, least = logits.double() / self.temperature, self.settings.answer, self.settings.min_confidence
        predictions = [Prediction(label=self.classes[index], index=index) for index in logits.argmax(1).tolist()]
        if least:
            for prediction, is_sure in zip(predictions, (logits.softmax(1).amax(1) >= least).tolist(), strict=True):
                prediction.update({"unsure": False} if is_sure else {"label": None, "index": None, "unsure": True})
        if answer == "label":
            return predictions
        # Through `reveal`, so that attacks on this format see all that a client does.
        shown = reveal(logits, f"top-{len(self.classes)}" if answer == "scores" else answer)
        ranked = shown.sort(dim=1, descending=True, stable=True)
        count = int(shown.isfinite().sum(1).max())
        rows = zip(ranked.values[:, :count].exp().tolist(), ranked.indices[:, :count].tolist(), strict=True)
        for prediction, row in zip(predictions, rows, strict=True):
            prediction["scores"] = [
                Score(label=self.classes[index], index=index, probability=chance)
                for chance, index in zip(*row, strict=True)
            ]
        return predictions
