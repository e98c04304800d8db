"""Random views: a photo that is shifted, zoomed or mirrored is as natural as before, so each view is another model."""

from dataclasses import dataclass, field, replace
from typing import Self

from torch import Tensor

from clip_disco.answers import repeated
from clip_disco.config.recipe import Precision, ViewSettings
from clip_disco.data.augment import warped
from clip_disco.defences.base import Defence, NoiseSource
from clip_disco.defences.draws import Draws, RandomSource
from clip_disco.fingerprints import digest
from clip_disco.models.base import Hook
from clip_disco.seeds import derive_seed

MIRRORS_FROM = 0.5  # the share of the views' size; there is no such thing as a slight mirror


@dataclass(frozen=True)
class Views:
    """Called on [B, C, H, W] pixels, it gives each image a fresh view. Gradients pass through."""

    shift: float = 0.0
    zoom: float = 0.0
    mirror: bool = False
    noise: float = 0.0
    draws: RandomSource = field(default_factory=Draws, compare=False, repr=False)

    @classmethod
    def of(cls, settings: ViewSettings | None) -> Self:
        return cls(settings.shift, settings.zoom, bool(settings.mirror), settings.noise) if settings else cls()

    def settings(self) -> ViewSettings | None:
        return ViewSettings(shift=self.shift, zoom=self.zoom, mirror=self.mirror, noise=self.noise) if self else None

    def __bool__(self) -> bool:
        return any((self.shift, self.zoom, self.mirror, self.noise))

    def __call__(self, images: Tensor) -> Tensor:
        if len(images) and (self.shift or self.zoom or self.mirror):
            flip, right, down, zoom = self.draws.uniform((len(images), 4), images.device).unbind(1)
            # By fractions of a pixel, so that no two views are alike.
            right, down = (2 * self.shift * (2 * share - 1) for share in (right, down))
            scale = 1 / (1 - self.zoom * zoom)
            images = warped(images, (flip < 0.5) & self.mirror, right, down, 0 * zoom, scale, "reflection")
        # Not clipped: on a black ground, that would remove half of the noise and leave an attack's pattern whole.
        return images.add(self.draws.normal(images.shape, images.device), alpha=self.noise) if self.noise else images

    def scaled(self, share: float) -> Self:
        sizes = {name: share * getattr(self, name) for name in ("shift", "zoom", "noise")}
        return replace(self, mirror=self.mirror and share >= MIRRORS_FROM, **sizes)

    def reseeded(self, seed: int) -> Self:
        return replace(self, draws=Draws(derive_seed(seed, "views")))


NO_VIEWS = Views()


class Viewed(NoiseSource):
    """Any model behind random views. Its strength is the share of their size."""

    strengths = (1.0, 1 / 32, 1.0)

    def __init__(self, inner: Defence, views: Views, strength: float = 1.0) -> None:
        super().__init__(inner)
        self._full_views, self.views, self.strength = views, views.scaled(strength), strength
        self.is_random = inner.is_random or bool(self.views)
        self.has_bf16, self.scores_may_mislead, self.noise = inner.has_bf16, inner.scores_may_mislead, inner.noise

    def forward(self, images: Tensor) -> Tensor:
        return self.inner.answers(self.views(images), 1)[0]

    def answers(self, images: Tensor, repeats: int) -> Tensor:
        return repeated(self, images, repeats) if self.views else self.inner.answers(images, repeats)

    def observed(self, images: Tensor, hook: Hook) -> Tensor:
        return self.inner.observed(self.views(images), hook)

    def with_strength(self, strength: float) -> Self:
        return type(self)(self.inner, self._full_views, strength)

    def variant(self, seed: int | None, precision: Precision = "fp32") -> Self:
        views = self._full_views if seed is None else self._full_views.reseeded(seed)
        return type(self)(self.inner.variant(seed, precision), views, self.strength)

    def identity(self, examples: Tensor) -> str:
        return digest(self.views, self.inner.identity(examples))
