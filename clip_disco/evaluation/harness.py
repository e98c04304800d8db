"""Run one attack on one model, distrust what it returns, and score it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import Tensor

from clip_disco.attacks import ATTACKS
from clip_disco.attacks.oracle import Model, Oracle
from clip_disco.config.plan import AttackSettings
from clip_disco.config.reading import validate
from clip_disco.data.images import ROUNDING, check_pixels
from clip_disco.defences.disco import Disco
from clip_disco.errors import DiscoError
from clip_disco.evaluation.victims import CallableVictim, Output, SetVictim, Victim
from clip_disco.intervals import accuracy_estimate
from clip_disco.seeds import derive_seed

log = logging.getLogger(__name__)

PROBE_IMAGES = 8  # shown to a callable repeatedly, to learn whether it is random


@dataclass(frozen=True)
class AttackResult:
    adversarial: Tensor  # [B, C, H, W]
    queries: Tensor  # [B] spent by the attack
    scores: Tensor  # [B] chance that a fresh answer to the adversarial image is right
    clean_scores: Tensor  # [B] the same before the attack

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
    model: Model,
    images: Tensor,
    labels: Tensor | Sequence[int],
    *,
    attack: str = "square-linf",
    epsilon: float | str = 0.05,
    queries: int = 1000,
    draws: int = 50,
    batch_size: int = 128,
    seed: int = 0,
    output: Output = "logits",
    is_random: bool | None = None,
    square: Mapping[str, Any] | None = None,
) -> AttackResult:
    """Attack any callable from [B, C, H, W] pixels in [0, 1] to scores. See docs/python-api.md.

    Every image counts: one that the model already gets wrong scores 0.
    """
    options = {
        "attack": attack,
        "epsilon": epsilon,
        "queries": queries,
        "draws": draws,
        "batch_size": batch_size,
        "seed": seed,
        "square": square or {},
    }
    settings = validate(AttackSettings, options)
    if output not in get_args(Output):
        raise DiscoError(f"output should be one of {get_args(Output)}, got {output!r}")
    check_pixels(images)
    images, labels = images.float().clamp(0, 1), torch.as_tensor(labels, device=images.device)
    if not len(images) or labels.shape != images.shape[:1] or labels.is_floating_point():
        raise DiscoError(
            f"Expected at least one image, and one whole-number label for each; "
            f"got {len(images)} images and {labels.dtype} labels of shape {list(labels.shape)}"
        )
    labels = labels.long()
    victim: Victim
    if isinstance(model, Disco):
        device = model.particles.device
        images, labels = images.to(device), labels.to(device)
        victim = SetVictim(model, draws, derive_seed(seed, "scoring"))
        victim.choose_precision(model.precision, images, labels)
    else:
        victim = CallableVictim(model, output, draws, images[: min(PROBE_IMAGES, batch_size)], is_random)

    def run() -> AttackResult:
        return run_attack(victim, images, labels, _score(victim, images, labels, settings.batch_size), settings)

    result = run()
    # A majority vote answers clean images alike, and shows that it is random only once an attack has stopped.
    if not victim.is_random and (result.scores[result.queries < settings.queries] > 0).any():
        log.warning("The model's answers vary on attacked images: attacking it afresh as a random model")
        victim.is_random = True
        result = run()
    return result


@torch.no_grad()
def run_attack(
    victim: Victim,
    images: Tensor,
    labels: Tensor,
    clean_scores: Tensor,
    settings: AttackSettings,
    on_queries: Callable[[int], object] = lambda count: None,
) -> AttackResult:
    """`on_queries` hears of every query made or saved, so its counts add up to the whole budget."""
    adversarial, spent = images.clone(), torch.zeros_like(labels)
    generator = torch.Generator(images.device).manual_seed(derive_seed(settings.seed, "attack"))
    # An image that is always misclassified needs no attack.
    targets = (clean_scores > 0).nonzero().flatten().to(images.device)
    for batch in targets.split(settings.batch_size) if len(targets) else ():
        oracle = Oracle(victim.query, labels[batch], settings.queries, victim.is_random, on_queries)
        returned = ATTACKS[settings.attack](oracle, images[batch], settings, generator)
        _check_within_bounds(returned, images[batch], settings)
        adversarial[batch], spent[batch] = returned, oracle.spent
        on_queries(len(batch) * settings.queries - int(oracle.spent.sum()))
    scores = _score(victim, adversarial, labels, settings.batch_size)
    return AttackResult(adversarial, spent.cpu(), scores, clean_scores)


def _score(victim: Victim, images: Tensor, labels: Tensor, batch_size: int) -> Tensor:
    batches = zip(images.split(batch_size), labels.split(batch_size), strict=True)
    return torch.cat([victim.accuracy(*batch) for batch in batches])


def _check_within_bounds(returned: Tensor, images: Tensor, settings: AttackSettings) -> None:
    in_range = returned.shape == images.shape and ((returned >= 0) & (returned <= 1)).all()
    if not in_range or (returned - images).abs().max() > settings.epsilon + ROUNDING:
        raise RuntimeError(f"{settings.attack} returned an image outside [0, 1] or further than {settings.epsilon}")
