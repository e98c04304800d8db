"""Models whose robustness is known, for the tests of attacks."""

import torch

from clip_disco.attacks.goal import Goal
from clip_disco.attacks.oracle import Surrogate
from clip_disco.attacks.settings import AttackSettings
from clip_disco.defences.base import Defence
from clip_disco.evaluation.harness import Setup, attack_batch


class Spy:
    def __init__(self, model):
        self.model, self.batches = model, []

    def __call__(self, images):
        self.batches.append(images.clone())
        return self.model(images)


class Plain(Defence):
    """A function as a defence, with nothing asked of it beforehand."""

    scores_may_mislead = False

    def __init__(self, model, is_random=False):
        super().__init__()
        self.model, self.is_random = model, is_random

    def forward(self, images):
        return self.model(images)


class Linear:
    """Class 0 until `weights . (image - 0.5)` passes `slack`, so that the best attack of each norm is known."""

    def __init__(self, shape, slack, classes=2):
        generator = torch.Generator().manual_seed(0)
        coarse = torch.randn(1, shape[0], 4, 4, generator=generator)
        weights = torch.nn.functional.interpolate(coarse, shape[1:])[0]
        self.weights, self.slack, self.classes = weights / weights.norm(), slack, classes

    def __call__(self, images):
        pull = ((images - 0.5) * self.weights).sum((1, 2, 3)) - self.slack
        return torch.cat(
            [torch.stack([-pull, pull], dim=1) / 2, torch.full((len(images), self.classes - 2), -9.0)], dim=1
        )

    def rolled(self):
        self.weights = self.weights.roll((1, 2), (1, 2))
        return self

    def least(self, norm):
        """The distance from mid-grey to the boundary."""
        if norm == "l0":
            return (
                int(
                    (
                        0.5 * self.weights.abs().sum(0).flatten().sort(descending=True).values.cumsum(0) <= self.slack
                    ).sum()
                )
                + 1
            )
        return self.slack / float(self.weights.abs().sum() if norm == "linf" else 1)


def brightness(images):
    """Class 0 below a mean of 0.5: an image is breakable just when its mean is within epsilon of that."""
    mean = images.flatten(1).mean(1)
    return torch.stack([0.5 - mean, mean - 0.5], dim=1)


def constant(images):
    return torch.tensor([1.0, 0.0]).expand(len(images), 2)


def coin(images):
    return torch.rand(len(images), 2)


def grey(*levels, shape=(3, 8, 8)):
    return torch.tensor(levels)[:, None, None, None].expand(-1, *shape).clone()


def zeros(count):
    return torch.zeros(count, dtype=torch.long)


def attack_directly(spy, images, is_random=False, surrogate=None, marks=(), **settings):
    """The outcome at each radius. The spy sees the attack's queries, and not the scoring."""
    settings = AttackSettings(**{"attack": "square-linf", "epsilon": 0.05} | settings)
    surrogate = surrogate and Surrogate(surrogate, surrogate)
    setup = Setup(Plain(spy, is_random), Plain(spy.model, is_random), settings, surrogate, marks, finds_falls=True)
    return attack_batch(setup, images, Goal(zeros(len(images))), seed=0)
