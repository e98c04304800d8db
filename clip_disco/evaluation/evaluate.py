"""`clip_disco.evaluate` and `clip_disco.score`: one attack on any model, or one that was run elsewhere."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from clip_disco.attacks.base import ATTACKS, Attack
from clip_disco.attacks.eight_bits import on_grid
from clip_disco.attacks.goal import Goal
from clip_disco.attacks.norms import Ball, length
from clip_disco.attacks.settings import AttackSettings, effective_strategy
from clip_disco.config.reading import Radius, Settings, validate
from clip_disco.defences.base import Defence
from clip_disco.defences.disco import Disco, PublicBackbone
from clip_disco.defences.external import ExternalModel, ExternalSettings
from clip_disco.defences.inputs import as_labelled, as_pixels
from clip_disco.defences.named import open_model
from clip_disco.errors import DiscoError
from clip_disco.evaluation.harness import NotDeterministic, robust_scores
from clip_disco.evaluation.images import ArrayBatches
from clip_disco.evaluation.jobs import Job, images_per_batch, skip_reason
from clip_disco.evaluation.plan import DEFAULT_RADII
from clip_disco.evaluation.precision import query_precision
from clip_disco.evaluation.suite import has_coarse_scores
from clip_disco.evaluation.surrogates import imitate
from clip_disco.evaluation.targets import random_targets, targeted_goal
from clip_disco.hardware import full_fp32
from clip_disco.intervals import accuracy_estimate
from clip_disco.seeds import derive_seed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AttackResult:
    adversarial: Tensor  # [B, C, H, W]
    queries: Tensor  # [B] spent by the attack
    scores: Tensor  # [B] chance that a fresh answer to the adversarial image is right or, with a target, not that
    clean_scores: Tensor  # [B] chance of a right answer before the attack
    distances: Tensor  # [B] of the adversarial image; for a label attack, of the closest wrong one in any radius
    requests: int | None = None  # every image that somebody else's model was sent, for whatever purpose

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
    model: Callable[[Any], Any] | str,
    images: Any,
    labels: Any,
    *,
    attack: str | Attack | type[Attack] = "square-linf",
    epsilon: float | str | None = None,
    target: int | str | Sequence[int] | Tensor | None = None,
    surrogate: Any = None,
    **options: Any,
) -> AttackResult:
    """Attack any callable from [B, C, H, W] pixels in [0, 1] to scores or labels. See docs/python-api.md.

    Every image counts: one that the model already gets wrong scores 0.
    """
    about_model = _about_model(options)
    settings = _settings(attack, epsilon, options)
    images, labels = as_labelled(images, labels)
    defence, images, labels = _opened(
        model, on_grid(images) if settings.quantize else images, labels, about_model, settings.batch_size
    )
    goal = _goal(target, defence, images, labels, settings)
    if surrogate is not None:
        surrogate = _as_defence(surrogate, images[:2], ExternalSettings(), settings.batch_size)
    elif isinstance(network := defence.network, Disco) and network.particles.public_model("fp32"):
        surrogate = PublicBackbone(network.particles)
    own = None if settings.surrogate == "copy" and isinstance(surrogate, PublicBackbone) else surrogate
    imitation = imitate(defence, settings.surrogate, own, images) if settings.surrogate else None
    if reason := skip_reason(settings, defence, imitation is not None, goal.is_targeted):
        raise DiscoError(f"{settings.attack.title()} does not apply: {reason}")

    def run(defence: Defence) -> AttackResult:
        strategy = effective_strategy(settings.strategy, settings.attack, defence.is_random)
        wanted = settings.model_copy(update={"strategy": strategy})
        precision = query_precision(defence, wanted, getattr(defence, "precision", "fp32"), images, labels)
        return _run(Job("", defence, wanted, imitation, precision=precision, is_benchmark=False), images, labels, goal)

    with full_fp32(images.device):
        try:
            result = run(defence)
        except NotDeterministic:
            log.warning("The model's answers vary on attacked images: attacking it afresh as a random model")
            result = run(defence.replaced(is_random=True))
        survived = settings.attack.sees == "scores" and result.robust_accuracy > 0
        if survived and has_coarse_scores(defence, images, labels):
            log.warning("The model's scores barely move, which blinds this attack. Try attack='evolution-labels'.")
    return replace(result, requests=_requests(defence))


class _Limit(Settings):
    epsilon: Radius


@torch.no_grad()
def score(
    model: Callable[[Any], Any] | str,
    images: Any,
    labels: Any,
    adversarial: Any,
    *,
    epsilon: float | str,
    norm: str = "linf",
    draws: int = 50,
    **options: Any,
) -> AttackResult:
    """Score attacked images that were made elsewhere, as the benchmark scores its own. See docs/python-api.md."""
    about_model, ball = _about_model(options), Ball(norm, validate(_Limit, {"epsilon": epsilon} | options).epsilon)  # type: ignore[arg-type]
    if norm not in ("linf", "l2", "l0") or draws < 1:
        raise DiscoError(f"norm should be linf, l2 or l0, and draws at least 1, got {norm!r} and {draws}")
    defence, images, labels = _opened(model, *as_labelled(images, labels), about_model, 128)
    adversarial = as_pixels(adversarial).to(images).clamp(0, 1)
    if adversarial.shape != images.shape:
        raise DiscoError(f"Expected attacked images of shape {list(images.shape)}, got {list(adversarial.shape)}")
    distances = length(ball.norm, adversarial - images).cpu()
    if outside := int((~ball.holds(images, adversarial)).sum()):
        raise DiscoError(f"{outside} images lie outside the radius, by up to {distances.max() - ball.radius:.3g}")
    judge, goal = defence.variant(derive_seed(0, "scoring")), Goal(labels)
    with full_fp32(images.device):
        after, before = (_scores(judge, batch, goal, draws, 128) for batch in (adversarial, images))
    return AttackResult(adversarial, torch.zeros(len(images)).long(), after, before, distances, _requests(defence))


def _about_model(options: dict[str, Any]) -> ExternalSettings:
    keys = [key for key in ("output", "takes", "is_random", "max_requests") if key in options]
    return validate(ExternalSettings, {key: options.pop(key) for key in keys})


def _settings(attack: Any, epsilon: float | str | None, options: dict[str, Any]) -> AttackSettings:
    norm: Any = getattr(ATTACKS.built_in.get(attack) if isinstance(attack, str) else attack, "norm", "linf")
    if epsilon is None and norm not in DEFAULT_RADII:
        raise DiscoError(f"epsilon: must be set for an {norm} attack")
    given = {key: value for key, value in options.items() if value is not None}
    return validate(
        AttackSettings, given | {"attack": attack, "epsilon": [DEFAULT_RADII[norm][0] if epsilon is None else epsilon]}
    )


def _as_defence(model: Any, examples: Tensor, settings: ExternalSettings, batch_size: int) -> Defence:
    if isinstance(model, Defence):
        return model
    return ExternalModel(open_model(model, examples.device), examples, settings, batch_size)


def _opened(
    model: Any, images: Tensor, labels: Tensor, settings: ExternalSettings, batch_size: int
) -> tuple[Defence, Tensor, Tensor]:
    defence = _as_defence(model, images, settings, batch_size)
    if isinstance(defence.network, Disco):
        images = defence.network.checked(images)
    _check_classes(defence, labels, "labels")
    return defence, images, labels.to(images.device)


def _check_classes(defence: Defence, labels: Tensor, name: str) -> None:
    network = defence.network
    count = len(network.classes) if isinstance(network, Disco) else getattr(network, "class_count", None)
    if labels.min() < 0 or (count and labels.max() >= count):
        raise DiscoError(f"The model has {count} classes, but {name} run from {labels.min()} to {labels.max()}")


def _goal(target: Any, defence: Defence, images: Tensor, labels: Tensor, settings: AttackSettings) -> Goal:
    if target is None:
        return Goal(labels)
    source = ArrayBatches(images, labels)
    if isinstance(target, str):
        if target != "random":
            raise DiscoError(f"target should be 'random', a class's number, or one for each image, got {target!r}")
        targets = random_targets(labels, source, settings.seed)
    else:
        targets = torch.as_tensor(target)
        targets = as_labelled(images, targets.expand(len(labels)) if not targets.ndim else targets)[1]
    _check_classes(defence, targets, "targets")
    return targeted_goal(targets, source, settings.attack.sees == "labels" and settings.attack.can_target)


def _requests(defence: Defence) -> int | None:
    return defence.network.counter.images if isinstance(defence.network, ExternalModel) else None


def _scores(judge: Defence, images: Tensor, goal: Goal, draws: int, size: int) -> Tensor:
    parts = torch.arange(len(images)).split(size)
    return torch.cat([robust_scores(judge, images[part], goal.of(part), draws) for part in parts])


def _run(job: Job, images: Tensor, labels: Tensor, goal: Goal) -> AttackResult:
    settings = job.settings
    judge, size = job.defence.variant(derive_seed(settings.seed, "scoring")), images_per_batch(settings, images)
    clean_scores = _scores(judge, images, Goal(labels), settings.draws, size)
    scores = _scores(judge, images, goal, settings.draws, size) if goal.is_targeted else clean_scores.clone()
    adversarial, spent, distances = images.clone(), torch.zeros(len(images), dtype=torch.long), torch.zeros(len(images))
    standing = (scores > 0).nonzero().flatten()  # the others need no attack
    for batch, (outcome,) in job.run(images, goal, standing):
        adversarial[batch], scores[batch] = outcome.adversarial.to(images.device), outcome.scores
        spent[batch], distances[batch] = outcome.queries, outcome.distances
    return AttackResult(adversarial, spent, scores, clean_scores, distances)
