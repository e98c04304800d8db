"""Somebody else's model: any function from images to scores or labels."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from clip_disco.answers import share_correct
from clip_disco.config.reading import Settings
from clip_disco.data.images import Preprocess
from clip_disco.defences.base import Defence
from clip_disco.defences.stages import find_stages
from clip_disco.errors import DiscoError
from clip_disco.fingerprints import code_digest, digest
from clip_disco.models.base import Hook

log = logging.getLogger(__name__)

PROBE_IMAGES = 8
# Equal answers this often mean a deterministic model: one coin toss an answer would pass once in 500 million.
REPEATS_TO_SHOW_RANDOMNESS = 30
DRAWS_IF_DETERMINISTIC = 5  # more than one, to catch a model that is random only near its boundary
HALF_PRECISION = (
    "The model returns half-precision scores, whose rounding hinders attacks and can pass for a defence. "
    "Evaluate a copy that runs in fp32."
)
Side = Annotated[int, Field(ge=1, le=4096)]


class ExternalSettings(Settings):
    """About a model that is not a set. Its name is no key, because a plan file must never run code."""

    output: Literal["logits", "probabilities", "labels"] = "logits"
    takes: Literal["auto", "torch", "numpy"] = "auto"
    is_random: bool | None = None
    image_size: Side | tuple[Side, Side] | None = None
    greyscale: bool = False
    max_requests: PositiveInt | None = None


@dataclass
class RequestCounter:
    """Counts every image that is sent to a model, whatever the purpose."""

    limit: int | None = None
    images: int = 0

    def charge(self, images: int) -> None:
        if self.limit is not None and self.images + images > self.limit:
            raise DiscoError(
                f"model.max_requests: the model has been sent {self.images:,} images, and {images:,} more would pass "
                f"the limit of {self.limit:,}. Raise it, or lower `images`, `queries`, `draws` or `clean_images`."
            )
        self.images += images


class ExternalModel(Defence):
    """`examples` are shown to the model, to learn what it takes, what it returns and whether it is random.

    With `classes`, the scores of a model that has that attribute too are picked and ordered by name.
    """

    def __init__(
        self,
        model: Callable[[Any], Any],
        examples: Tensor,
        settings: ExternalSettings = ExternalSettings(),  # noqa: B008
        batch_size: int = 128,
        classes: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.model, self.batch_size = model, batch_size
        # A model may speak for itself, as one behind a URL does.
        counter = getattr(model, "counter", None)
        self.counter = counter if isinstance(counter, RequestCounter) else RequestCounter(settings.max_requests)
        self.takes_8_bits, self.takes_numpy = getattr(model, "takes_8_bits", False), settings.takes == "numpy"
        self.columns = _columns(getattr(model, "classes", None), classes)
        examples = examples[:PROBE_IMAGES]
        unpicked = self._first_outputs(examples, settings.takes == "auto")
        self.gives_scores = getattr(model, "gives_scores", settings.output != "labels")
        first = self._checked(unpicked, min(len(examples), batch_size))
        self.class_count = first.shape[1] if self.gives_scores else None
        self.is_half = first.dtype in (torch.float16, torch.bfloat16)
        if self.is_half:
            log.warning(HALF_PRECISION)
        # Differences of probabilities vanish where a model is sure, and would stall the attack.
        sums_to_one = self.gives_scores and (unpicked >= 0).all() and ((unpicked.sum(1) - 1).abs() < 1e-2).all()
        self.takes_log = settings.output == "probabilities" or bool(sums_to_one)
        declared = getattr(model, "is_random", None) if settings.is_random is None else settings.is_random
        repeats = (self._outputs(examples[:batch_size]) for _ in range(REPEATS_TO_SHOW_RANDOMNESS - 1))
        varies = (not torch.equal(first.nan_to_num(), again.nan_to_num()) for again in repeats)
        self.is_random = any(varies) if declared is None else declared

    def train(self, mode: bool = True) -> ExternalModel:
        return self  # the model's mode is its owner's business

    def forward(self, images: Tensor) -> Tensor:
        outputs = self._outputs(images)
        if not self.gives_scores:
            return outputs.long()
        scores = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        return scores.clamp_min(0).log() if self.takes_log else scores

    def answers(self, images: Tensor, repeats: int) -> Tensor:
        return torch.stack([self(images) for _ in range(repeats)])

    def accuracy(self, images: Tensor, labels: Tensor, draws: int) -> Tensor:
        draws = draws if self.is_random else min(draws, DRAWS_IF_DETERMINISTIC)
        return share_correct(lambda repeats: self.answers(images, repeats), labels, draws)

    def with_hook(self, images: Tensor, hook: Hook) -> Tensor:
        with ExitStack() as hooks:
            for stage in find_stages(self.model):
                hooks.enter_context(stage.register_forward_pre_hook(lambda _, inputs: (hook(inputs[0]), *inputs[1:])))
            return self(images)

    def identity(self, examples: Tensor) -> str:
        """Answers that no seed repeats make it a new model every time, so nothing is resumed."""
        answers = Defence.identity(self.replaced(batch_size=1), examples[:2])
        return digest(code_digest(self.model), getattr(self.model, "code", None), answers)

    def _first_outputs(self, examples: Tensor, may_take_numpy: bool) -> Tensor:
        try:
            return self._call(examples[: self.batch_size])
        except (TypeError, AttributeError) as error:
            if not may_take_numpy:
                raise
            self.takes_numpy = True
            try:
                return self._call(examples[: self.batch_size])
            except TypeError, AttributeError:
                raise error from None

    def _outputs(self, images: Tensor) -> Tensor:
        return torch.cat([self._checked(self._call(part), len(part)) for part in images.split(self.batch_size)])

    def _call(self, images: Tensor) -> Tensor:
        """The model gets a copy and its outputs are copied, so neither side can alter the other's tensors."""
        self.counter.charge(len(images))
        outputs = self.model(images.detach().cpu().numpy().copy() if self.takes_numpy else images.clone())
        if isinstance(outputs, Mapping) or hasattr(outputs, "logits"):
            outputs = outputs.get("logits") if isinstance(outputs, Mapping) else outputs.logits
            if outputs is None:
                raise DiscoError("The model's output has no `logits`. Does the model lack a classification head?")
        elif isinstance(outputs, tuple) and outputs and hasattr(outputs[0], "shape"):
            outputs = outputs[0]  # the rest are features or auxiliary heads
        return torch.as_tensor(outputs, device=images.device).clone()

    def _checked(self, outputs: Tensor, count: int) -> Tensor:
        found = f"{outputs.dtype} {list(outputs.shape)}"
        if self.gives_scores:
            if outputs.ndim != 2 or len(outputs) != count or outputs.shape[1] < 2:
                raise DiscoError(
                    f"The model should return [{count}, classes] scores for two classes or more, got {found}. "
                    f"For a model that returns classes, set output=labels."
                )
            return outputs[:, self.columns] if self.columns else outputs
        if outputs.shape != (count,) or (outputs.is_floating_point() and (outputs != outputs.round()).any()):
            raise DiscoError(f"With output=labels the model should return [{count}] whole numbers, got {found}")
        if not self.columns:
            return outputs
        is_known, place = (outputs[:, None] == outputs.new_tensor(self.columns)).max(1)
        return torch.where(is_known, place, -1)


def preprocess_for(model: Any, settings: ExternalSettings) -> Preprocess:
    if size := settings.image_size:
        return Preprocess(size=(size, size) if isinstance(size, int) else size, greyscale=settings.greyscale)
    if not isinstance(own := getattr(model, "preprocess", None), Preprocess):
        raise DiscoError("model.image_size: must be set to the size of the images that the model takes")
    return own


def _columns(own: Sequence[Any] | None, wanted: Sequence[str] | None) -> list[int] | None:
    if own is None or wanted is None or (names := list(map(str, own))) == list(wanted):
        return None
    if unknown := [name for name in wanted if name not in names]:
        raise DiscoError(f"The model does not know the classes {unknown[:5]}; its own start {names[:5]}")
    return list(map(names.index, wanted))
