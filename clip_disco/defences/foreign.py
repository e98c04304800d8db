"""Somebody else's model: any function from images to scores or labels."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from clip_disco.answers import share_correct
from clip_disco.config.attack import Output
from clip_disco.config.recipe import Precision
from clip_disco.defences.base import Classifier
from clip_disco.errors import DiscoError
from clip_disco.particles.base import Tap

log = logging.getLogger(__name__)

PROBE_IMAGES = 8
# Equal answers this often mean a deterministic model: one coin toss an answer would pass once in 500 million.
REPEATS_TO_SHOW_RANDOMNESS = 30
DRAWS_IF_DETERMINISTIC = 5  # more than one, to catch a model that is random only near its boundary
COARSE_SCORES = (
    "The model returns half-precision scores, whose rounding hinders attacks and can pass for a defence. "
    "Evaluate a copy that runs in fp32."
)


class Foreign(Classifier):
    """`examples` are shown to the model, to learn what it returns and whether it is random."""

    def __init__(
        self, model: Callable[[Tensor], Any], output: Output, examples: Tensor, batch_size: int, is_random: bool | None
    ) -> None:
        self.model, self.batch_size, self.gives_scores = model, batch_size, output != "labels"
        examples = examples[:PROBE_IMAGES]
        first = self._outputs(examples)
        self.classes = first.shape[1] if self.gives_scores else None
        self.is_coarse = first.dtype in (torch.float16, torch.bfloat16)
        if self.is_coarse:
            log.warning(COARSE_SCORES)
        # Differences of probabilities vanish where a model is sure, and would stall the attack.
        sums_to_one = self.gives_scores and (first >= 0).all() and ((first.sum(1) - 1).abs() < 1e-2).all()
        self.takes_log = output == "probabilities" or bool(sums_to_one)
        repeats = (self._outputs(examples) for _ in range(REPEATS_TO_SHOW_RANDOMNESS - 1))
        if is_random is None:
            is_random = any(not torch.equal(first.nan_to_num(), again.nan_to_num()) for again in repeats)
        self.is_random = is_random

    def answers(self, images: Tensor, repeats: int) -> Tensor:
        return torch.stack([self.answer(images) for _ in range(repeats)])

    def answer(self, images: Tensor) -> Tensor:
        outputs = self._outputs(images)
        if not self.gives_scores:
            return outputs.long()
        scores = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        return scores.clamp_min(0).log() if self.takes_log else scores

    def variant(self, seed: int | None, precision: Precision = "fp32") -> "Foreign":
        return self

    def accuracy(self, images: Tensor, labels: Tensor, draws: int) -> Tensor:
        draws = draws if self.is_random else min(draws, DRAWS_IF_DETERMINISTIC)
        return share_correct(lambda repeats: self.answers(images, repeats), labels, draws)

    def disturbed(self, images: Tensor, tap: Tap) -> Tensor:
        with ExitStack() as hooks:
            for stage in _stages(self.model):
                hooks.enter_context(stage.register_forward_pre_hook(lambda _, inputs: (tap(inputs[0]), *inputs[1:])))
            return self.answer(images)

    def _outputs(self, images: Tensor) -> Tensor:
        """The model gets copies and its outputs are copied, so neither side can alter the other's tensors."""
        return torch.cat([self._checked(part.clone()).clone() for part in images.split(self.batch_size)])

    def _checked(self, images: Tensor) -> Tensor:
        outputs, count = torch.as_tensor(self.model(images), device=images.device), len(images)
        found = f"{outputs.dtype} {list(outputs.shape)}"
        if not self.gives_scores:
            if outputs.shape != (count,) or (outputs.is_floating_point() and (outputs != outputs.round()).any()):
                raise DiscoError(f"With output=labels the model should return [{count}] whole numbers, got {found}")
        elif outputs.ndim != 2 or len(outputs) != count or outputs.shape[1] < 2:
            raise DiscoError(
                f"The model should return [{count}, classes] scores for two classes or more, got {found}. "
                f"For a model that returns classes, set output=labels."
            )
        return outputs


def _stages(model: Any) -> Sequence[nn.Module]:
    """A ViT's blocks, a ResNet's stages, or else every convolution."""
    modules = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    for name, module in modules.items():
        if name.rpartition(".")[2] in ("blocks", "resblocks", "stages") and len(stages := list(module.children())):
            return stages
        if all(hasattr(module, f"layer{number}") for number in (1, 2, 3)):
            return [stage for name, stage in module.named_children() if name.startswith("layer")]
    if convolutions := [module for module in modules.values() if isinstance(module, nn.Conv2d)]:
        return convolutions
    raise DiscoError("defences: rf needs a torch module with transformer blocks, stages or convolutions")
