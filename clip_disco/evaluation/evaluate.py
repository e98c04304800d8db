"""`clip_disco.evaluate`: one attack on any model, from Python."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import Tensor

from clip_disco.answers import Model
from clip_disco.attacks.eight_bits import on_grid
from clip_disco.config.attack import KINDS, AttackSettings, Output, effective_strategy
from clip_disco.config.plan import DEFAULT_RADII
from clip_disco.config.reading import validate
from clip_disco.data.images import check_pixels
from clip_disco.defences.base import Defence
from clip_disco.defences.disco import Disco
from clip_disco.defences.foreign import Foreign
from clip_disco.defences.routed import Routed
from clip_disco.errors import DiscoError
from clip_disco.evaluation.harness import Contest, NotDeterministic, attack_batch, images_per_batch, why_not
from clip_disco.evaluation.precision import query_precision
from clip_disco.hardware import full_fp32
from clip_disco.intervals import accuracy_estimate
from clip_disco.seeds import derive_seed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AttackResult:
    adversarial: Tensor  # [B, C, H, W]
    queries: Tensor  # [B] spent by the attack
    scores: Tensor  # [B] chance that a fresh answer to the adversarial image is right
    clean_scores: Tensor  # [B] the same before the attack
    distances: Tensor  # [B] of the adversarial image; for a label attack, of the closest wrong one in any radius

    @property
    def robust_accuracy(self) -> float:
        return self.scores.mean().item()

    @property
    def clean_accuracy(self) -> float:
        return self.clean_scores.mean().item()

    @property
    def interval(self) -> tuple[float, float]:
        """95% for `robust_accuracy`."""
        estimate = accuracy_estimate(self.scores)
        return estimate.low, estimate.high


@torch.no_grad()
def evaluate(
    model: Callable[[Tensor], Any],
    images: Tensor,
    labels: Tensor | Sequence[int],
    *,
    attack: str = "square-linf",
    epsilon: float | str | None = None,
    output: Output = "logits",
    is_random: bool | None = None,
    surrogate: Model | None = None,
    **options: Any,
) -> AttackResult:
    """Attack any callable from [B, C, H, W] pixels in [0, 1] to scores or labels. See docs/python-api.md.

    `options` are `strategy`, and a plan's `queries`, `draws`, `seed`, `answer`, `quantize` and attack settings.
    Every image counts: one that the model already gets wrong scores 0.
    """
    settings = _settings(attack, epsilon, options)
    if output not in get_args(Output):
        raise DiscoError(f"output should be one of {get_args(Output)}, got {output!r}")
    images, labels = _checked(images, labels)
    if settings.quantize:
        images = on_grid(images)
    defence: Defence
    if isinstance(model, Disco):
        images = model.checked(images)
        defence, classes = Routed(model.particles, model.router, model.precision), len(model.classes) or None
        surrogate = surrogate or model.particles.public_model("fp32")
    else:
        defence = Foreign(model, output, images, settings.batch_size, is_random)
        classes = defence.classes
    if labels.min() < 0 or (classes and labels.max() >= classes):
        raise DiscoError(f"The model has {classes} classes, but labels run from {labels.min()} to {labels.max()}")
    if reason := why_not(settings, defence, surrogate is not None):
        raise DiscoError(f"{attack} does not apply: {reason}")
    with full_fp32(images.device):
        try:
            return _run(defence, images, labels.to(images.device), settings, surrogate)
        except NotDeterministic:
            log.warning("The model's answers vary on attacked images: attacking it afresh as a random model")
            defence.is_random = True
            return _run(defence, images, labels.to(images.device), settings, surrogate)


def _settings(attack: Any, epsilon: float | str | None, options: dict[str, Any]) -> AttackSettings:
    if epsilon is None and attack in KINDS and KINDS[attack].norm not in DEFAULT_RADII:
        raise DiscoError(f"epsilon: must be set for {attack}, as an {KINDS[attack].norm} radius")
    given = {key: value for key, value in options.items() if value is not None}
    radii = DEFAULT_RADII["linf"] if epsilon is None else [epsilon]
    return validate(AttackSettings, given | {"attack": attack, "epsilon": radii})


def _checked(images: Tensor, labels: Tensor | Sequence[int]) -> tuple[Tensor, Tensor]:
    check_pixels(images)
    labels = torch.as_tensor(labels, device=images.device)
    if not len(images) or labels.shape != images.shape[:1] or labels.is_floating_point():
        raise DiscoError(
            f"Expected at least one image, and one whole-number label for each; "
            f"got {len(images)} images and {labels.dtype} labels of shape {list(labels.shape)}"
        )
    return images.float().clamp(0, 1).contiguous(), labels.long()


def _run(
    defence: Defence, images: Tensor, labels: Tensor, settings: AttackSettings, surrogate: Model | None
) -> AttackResult:
    strategy = effective_strategy(settings.strategy, settings.attack, defence.is_random)
    settings = settings.model_copy(update={"strategy": strategy})
    precision = query_precision(defence, settings, getattr(defence, "precision", "fp32"), images, labels)
    judge = defence.variant(derive_seed(settings.seed, "scoring"))
    contest = Contest(defence.variant(None, precision), judge, settings, surrogate)
    size = images_per_batch(settings, images)
    batches = zip(images.split(size), labels.split(size), strict=True)
    clean_scores = torch.cat([judge.accuracy(*batch, settings.draws) for batch in batches])

    adversarial, scores = images.clone(), clean_scores.clone()
    spent, distances = torch.zeros(len(images), dtype=torch.long), torch.zeros(len(images))
    targets = (clean_scores > 0).nonzero().flatten()  # an image that is always misclassified needs no attack
    for batch in targets.split(size) if len(targets) else ():
        seed = derive_seed(settings.seed, "attack", int(batch[0]))
        (outcome,) = attack_batch(contest, images[batch], labels[batch], seed)
        adversarial[batch], scores[batch] = outcome.adversarial.to(images.device), outcome.scores
        spent[batch], distances[batch] = outcome.queries, outcome.distances
    return AttackResult(adversarial, spent, scores, clean_scores, distances)
