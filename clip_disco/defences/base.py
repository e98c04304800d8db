"""What a defence is: a module from pixels to logits, which says for itself how it should be attacked and scored."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn

from clip_disco.answers import Model, share_correct
from clip_disco.config.recipe import Precision
from clip_disco.errors import DiscoError
from clip_disco.fingerprints import code_digest, digest
from clip_disco.models.base import Hook
from clip_disco.registry import Registry, default_name
from clip_disco.seeds import seeded

PLAIN_VALUES = (bool, int, float, str, tuple, list)


class Materials(Protocol):
    """What a benchmark offers to `Defence.build`."""

    @property
    def undefended(self) -> Defence: ...

    @property
    def disco(self) -> Any: ...

    @property
    def votes(self) -> int: ...

    def calibrated(self, source: NoiseSource) -> Defence:
        """At the strength that the plan gives, or else at the highest that costs the allowed accuracy."""

    def fitted(self, name: str, fit: Callable[[Iterable[tuple[Tensor, Tensor]]], float], default: float) -> float:
        """What `fit` finds on batches of validation images and labels, or `default` if there are none."""


class Defence(nn.Module, ABC):
    """Subclass it, and write `forward` around `self.inner`. docs/extending.md has an example.

    The defaults are the cautious ones: they cost queries and time, and cannot flatter the defence.
    """

    name: ClassVar[str] = ""  # by default, the class's own in lower case with hyphens
    needs_set: ClassVar[bool] = False  # whether `build` takes a trained set, and not just any model
    is_random = True
    gives_scores = True
    scores_may_mislead = True  # then the standard suite attacks its labels too
    adaptive_strategies: tuple[str, ...] = ()  # that the standard suite adds for it
    is_exact = False  # whether `accuracy` needs no draws, though answers may be random
    has_bf16 = False
    routing = ""  # in words, where particles answer
    noise: float | None = None  # the level of added noise
    inner: Defence

    def __init__(self, inner: Model | None = None) -> None:
        super().__init__()
        if inner is not None:
            self.inner = inner if isinstance(inner, Defence) else _Function(inner)
            self.gives_scores = self.gives_scores and self.inner.gives_scores

    @abstractmethod
    def forward(self, images: Tensor) -> Tensor:
        """[B, C, H, W] pixels in [0, 1] -> [B, classes] logits or, if it gives no scores, [B] classes."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
            # Outside the compiled graph, which must not hold the draws.
            return torch.compiler.disable(super().__call__)(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    @classmethod
    def title(cls) -> str:
        return vars(cls).get("name") or default_name(cls)

    @classmethod
    def build(cls, materials: Materials) -> Defence:
        """The defence that a plan means by this class's name."""
        return cls(materials.undefended)

    def train(self, mode: bool = True) -> Self:
        """Stays in eval mode inside a host model: queries must never update batch-norm statistics."""
        return super().train(False)

    def answers(self, images: Tensor, repeats: int) -> Tensor:
        """[repeats, B, ...] fresh answers."""
        return torch.stack([self(images.clone()) for _ in range(repeats)])

    def accuracy(self, images: Tensor, labels: Tensor, draws: int) -> Tensor:
        """[B] chance, on the CPU, that a fresh answer is right (the paper's equation 12)."""
        return share_correct(lambda repeats: self.answers(images, repeats), labels, draws if self.is_random else 1)

    def with_hook(self, images: Tensor, hook: Hook) -> Tensor:
        """One answer for each image, with `hook` applied to the features that enter each hidden stage."""
        raise DiscoError(f"defences: rf needs a network, and cannot reach inside {self.title()}")

    def observed(self, images: Tensor, hook: Hook) -> Tensor:
        """One fresh answer for each image, while `hook` watches the features that enter each hidden stage."""
        return self.with_hook(images, hook)

    def variant(self, seed: int | None, precision: Precision = "fp32") -> Self:
        """The same defence with the draws of `seed`, or with its own where that is None."""
        return self.replaced(inner=self.inner.variant(seed, precision)) if hasattr(self, "inner") else self

    @property
    def network(self) -> Defence:
        """The innermost model."""
        return self.inner.network if hasattr(self, "inner") else self

    def around(self, network: Defence, examples: Tensor) -> Defence:
        """An attacker's differentiable imitation: this defence, around the `network` that he has."""
        return self.replaced(inner=self.inner.around(network, examples)) if hasattr(self, "inner") else network

    def identity(self, examples: Tensor) -> str:
        """Changes whenever its answers may. Those under a fixed seed stand in for whatever else decides them."""
        fields = {name: value for name, value in vars(self).items() if isinstance(value, PLAIN_VALUES)}
        own = [tensor for name, tensor in self.state_dict().items() if not name.startswith("inner.")]
        with seeded(0):
            answers = self.variant(0).answers(torch.cat([examples, torch.rand_like(examples)]), 1)
        return digest(
            code_digest(self), fields, *own, answers, hasattr(self, "inner") and self.inner.identity(examples)
        )

    def replaced(self, **attributes: Any) -> Self:
        """A copy that shares all else with this one."""
        other = copy.copy(self)
        other._modules = dict(self._modules)
        for name, value in attributes.items():
            setattr(other, name, value)
        return other


class _Function(Defence):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)


class NoiseSource(Defence):
    """A defence whose randomness has a strength, which `Validation.strongest` sets for a given cost in accuracy."""

    strengths: ClassVar[tuple[float, float, float]]  # where the search starts, and its least and most

    @abstractmethod
    def with_strength(self, strength: float) -> Self: ...


DEFENCES = Registry(Defence, "clip_disco.defences")  # type: ignore[type-abstract]
