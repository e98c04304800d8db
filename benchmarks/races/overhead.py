"""An attack's own work, against the time of the model in bf16, which is the cheapest that an attack can meet."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from clip_disco.attacks.base import ATTACKS
from clip_disco.attacks.goal import Goal
from clip_disco.attacks.settings import AttackSettings
from clip_disco.config.reading import validate
from clip_disco.config.recipe import Precision
from clip_disco.defences.disco import Disco
from clip_disco.evaluation.harness import Setup, attack_batch
from races.adapters import build
from races.attacks import saved_set
from races.steps import random_batch
from races.timing import DEVICE, Line, Options, compared, now

CNN_BATCH, ADAPTER_BATCH = 128, 128 if DEVICE.type == "cuda" else 4
PRECISIONS: tuple[Precision, ...] = ("bf16", "fp32")  # of the queries, and of the scoring


@torch.no_grad()
def on_cnns(options: Options) -> Iterator[Line]:
    yield from _each_attack(*saved_set(options, 40, 40, CNN_BATCH))


@torch.no_grad()
def on_the_default(options: Options) -> Iterator[Line]:
    particles, recipe = build(options, None, is_hardened=True)
    model, (images, _) = Disco.of(particles, recipe.router), random_batch(particles, ADAPTER_BATCH)
    yield from _each_attack(model, images, model(images).argmax(1))


class _Timed(Disco):
    seconds = 0.0

    def _timed(self, work: Callable[[], Tensor]) -> Tensor:
        before, start, result = self.seconds, now(), work()
        self.seconds = before + now() - start  # scoring calls `answers`, whose time must not count twice
        return result

    def answers(self, images: Tensor, repeats: int, known: Tensor | None = None) -> Tensor:
        return self._timed(partial(super().answers, images, repeats))

    def accuracy(self, images: Tensor, labels: Tensor, draws: int, known: Tensor | None = None) -> Tensor:
        return self._timed(partial(super().accuracy, images, labels, draws))


def _each_attack(model: Disco, images: Tensor, labels: Tensor) -> Iterator[Line]:
    """Scoring counts for neither side."""
    for attack, kind in ATTACKS.built_in.items():
        if kind.surrogate or kind.knows_guard:
            continue
        queries, radius = 300 if kind.sees == "labels" else 64, {"linf": 0.02, "l2": 0.5, "l0": 4}[kind.norm]
        settings = validate(AttackSettings, {"attack": attack, "epsilon": radius, "queries": queries})
        for _ in range(2 if DEVICE.type == "cuda" else 1):  # a GPU's first run loads kernels and records graphs
            victim, judge = (_Timed(model.particles, model.router, each, model.views) for each in PRECISIONS)
            start = now()
            attack_batch(Setup(victim, judge, settings), images, Goal(labels), seed=0)
            own = now() - start - victim.seconds - judge.seconds
        line = compared(attack, own, "the model", victim.seconds, len(images))
        yield line._replace(ratio=f"{own / victim.seconds:.1%}", remark=f"{queries} queries")
