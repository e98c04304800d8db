"""A loaded set that reveals no more than its answer format allows."""

from collections.abc import Sequence
from typing import NotRequired

import torch
from torch import Tensor
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from clip_disco.answers import reveal
from clip_disco.config.use import Answering
from clip_disco.data.images import to_unit_range
from clip_disco.hardware import default_device, resolve_precision
from clip_disco.loading import load


class Score(TypedDict):
    label: str
    index: int  # in the set's class list, where two classes may share a name
    probability: float


class Prediction(TypedDict):
    label: str
    index: int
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
        self.answer, self.preprocess, self.classes = settings.answer, self.model.preprocess, self.model.classes

    @torch.inference_mode()
    def __call__(self, pixels: Sequence[Tensor]) -> list[Prediction]:
        """One fresh draw for each of the uint8 images."""
        logits = self.model(to_unit_range(torch.stack(list(pixels))))
        predictions = [Prediction(label=self.classes[index], index=index) for index in logits.argmax(1).tolist()]
        if self.answer == "label":
            return predictions
        # Through `reveal`, so that attacks on this format see all that a client does.
        shown = reveal(logits, f"top-{len(self.classes)}" if self.answer == "scores" else self.answer)
        ranked = shown.sort(dim=1, descending=True, stable=True)
        count = int(shown.isfinite().sum(1).max())
        rows = zip(ranked.values[:, :count].exp().tolist(), ranked.indices[:, :count].tolist(), strict=True)
        for prediction, row in zip(predictions, rows, strict=True):
            prediction["scores"] = [
                Score(label=self.classes[index], index=index, probability=chance)
                for chance, index in zip(*row, strict=True)
            ]
        return predictions
