"""The attacker's own model of each defence: a network that he has, behind the randomness that the defence adds."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from clip_disco.attacks.base import SurrogateKind
from clip_disco.attacks.goal import Goal
from clip_disco.attacks.oracle import Surrogate
from clip_disco.defences.base import Defence
from clip_disco.defences.disco import Disco
from clip_disco.defences.routing import GatedRouter

log = logging.getLogger(__name__)

MISSING = {
    "given": "it needs a surrogate, which surrogate=SET_DIR or --surrogate names",
    "copy": "it needs a set's recipe, and validation images or surrogate.source to train a copy on",
    "victim": "it needs the model's gradients",
}


@dataclass(frozen=True)
class Imitation:
    network: Defence
    defended: Defence

    def seeded(self, seed: int) -> Surrogate:
        network, defended = self.network.variant(seed), self.defended.variant(seed)
        return Surrogate(_answer(network), _answer(defended), defended.is_random)


def _answer(defence: Defence) -> Callable[[Tensor], Tensor]:
    return lambda images: defence.answers(images, 1)[0]


def imitate(defence: Defence, kind: SurrogateKind, network: Defence | None, examples: Tensor) -> Imitation | None:
    """With the attacker's `network`, or with the victim's own. None where he has none, or it has no gradients."""
    own = defence.network
    if kind == "victim":
        network = own if _has_gradient(own, examples) else None
    if network is None:
        return None
    if network is not own and isinstance(network, Disco) and isinstance(own, Disco):
        # The mean of a subset router's answers is the ensemble's, but gates must be drawn to be averaged.
        can_gate = isinstance(own.router, GatedRouter) and network.particles.public_model("fp32")
        if network.particles.count >= own.router.particles and (kind == "copy" or can_gate):
            strength = own.particles.strength if kind == "copy" else network.particles.strength
            network = Disco(network.particles.scaled(strength), own.router)
    defended = defence.around(network, examples)
    if defended is not network and not _has_gradient(defended, examples):
        log.warning("No gradient passes through %s, so transfer attacks leave it out of the surrogate", defence.title())
        defended = network
    return Imitation(network, defended)


@torch.enable_grad()
def _has_gradient(defence: Defence, examples: Tensor) -> bool:
    images = examples[:2].clone().requires_grad_()
    try:
        scores = defence.variant(0).answers(images, 1)[0]
        losses = Goal(scores.argmax(-1)).log_odds(scores)
        return bool(torch.autograd.grad(losses.sum(), images)[0].nan_to_num().any())
    except RuntimeError, TypeError, IndexError:  # it left torch, or gave labels
        return False
