"""A model under attack: how it answers, and how an image is scored against it."""

from abc import ABC, abstractmethod

from torch import Tensor

from clip_disco.answers import share_correct
from clip_disco.config.recipe import Precision
from clip_disco.particles.base import Tap


class Defence(ABC):
    is_random: bool
    gives_scores = True
    is_exact = False  # whether `accuracy` needs no draws, though answers may be random
    has_bf16 = False
    router = ""  # in words, where particles answer
    noise: float | None = None  # the level of added noise

    @abstractmethod
    def answers(self, images: Tensor, repeats: int) -> Tensor:
        """[repeats, B, classes] logits of fresh draws, or [repeats, B] classes where it gives no scores."""

    @abstractmethod
    def variant(self, seed: int | None, precision: Precision = "fp32") -> "Defence":
        """The same defence with the draws of `seed`, or with its own where that is None."""

    def settings(self) -> tuple:
        """All that decides its answers, besides the weights and the draws."""
        return ()

    def accuracy(self, images: Tensor, labels: Tensor, draws: int) -> Tensor:
        """[B] chance, on the CPU, that a fresh answer is right (the paper's equation 12)."""
        return share_correct(lambda repeats: self.answers(images, repeats), labels, draws if self.is_random else 1)


class Classifier(Defence):
    """A network itself, which the other defences wrap."""

    @abstractmethod
    def variant(self, seed: int | None, precision: Precision = "fp32") -> "Classifier": ...

    @abstractmethod
    def disturbed(self, images: Tensor, tap: Tap) -> Tensor:
        """One answer for each image, with `tap` applied to the features that enter each stage."""
