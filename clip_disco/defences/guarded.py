"""A model behind a guard, as a row of the benchmark. It has no state: the harness gives each attack a memory."""

from typing import Any

from torch import Tensor

from clip_disco.defences.base import Defence
from clip_disco.fingerprints import digest


class Guarded(Defence):
    """By itself it answers as its model does, which is how a guard with an empty memory would."""

    name = "guarded"

    def __init__(self, inner: Defence, rules: Any) -> None:
        super().__init__(inner)
        self.rules = rules
        for fact in ("is_random", "is_exact", "has_bf16", "scores_may_mislead", "routing", "noise"):
            setattr(self, fact, getattr(inner, fact))

    @classmethod
    def build(cls, materials: Any) -> Defence:
        return cls(materials.served, materials.guard_rules())

    def forward(self, images: Tensor) -> Tensor:
        return self.answers(images, 1)[0]

    def answers(self, images: Tensor, repeats: int) -> Tensor:
        return self.inner.answers(images, repeats)

    def accuracy(self, images: Tensor, labels: Tensor, draws: int) -> Tensor:
        return self.inner.accuracy(images, labels, draws)

    def around(self, network: Defence, examples: Tensor) -> Defence:
        return self.inner.around(network, examples)

    def identity(self, examples: Tensor) -> str:
        return digest(self.title(), self.rules.identity(), self.inner.identity(examples))


class BehindBlacklight(Guarded):
    name = "blacklight"

    @classmethod
    def build(cls, materials: Any) -> Defence:
        return cls(materials.served, materials.blacklight_rules())
