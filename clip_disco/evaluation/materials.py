"""Build a plan's defences, with their noise calibrated on validation images."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clip_disco.calibration import accuracy_drop
from clip_disco.defences.base import DEFENCES, Defence, NoiseSource
from clip_disco.defences.calibration import Validation
from clip_disco.defences.disco import Disco, Ensemble, Undefended
from clip_disco.defences.guarded import Guarded
from clip_disco.defences.noise import FeatureNoise
from clip_disco.errors import DiscoError
from clip_disco.evaluation.cache import Cache
from clip_disco.evaluation.guarding import BlacklightRules, GuardRules
from clip_disco.evaluation.images import Images, as_validation, fingerprint
from clip_disco.evaluation.plan import Plan
from clip_disco.evaluation.study import UNNAMED, Study
from clip_disco.guard.blacklight import Blacklight
from clip_disco.guard.fitting import fit_likeness
from clip_disco.guard.stored import Fitted, read_fitted
from clip_disco.hardware import resolve_precision
from clip_disco.seeds import derive_seed, seeded

log = logging.getLogger(__name__)

LEAST_DROP = 0.01
ATTACKERS_PHOTOS = 200


def build_defences(
    study: Study, plan: Plan, own: Mapping[str, type[Defence]], cache: Cache
) -> tuple[dict[str, Defence], list[str]]:
    """Each row's defence, and notes on how they were made. `own` are the caller's classes."""
    materials, extra = PlanMaterials(study, plan, cache), list(study.models)
    is_alone = not study.disco and extra == [UNNAMED]  # then it is the undefended row
    usual: list[Any] = [Undefended] * (bool(study.disco) or study.undefended not in study.models.values())
    if study.disco:
        compares = not (plan.attacks or plan.defences) and materials.can_build(FeatureNoise)
        usual += [Ensemble, *[FeatureNoise] * compares, Disco]
    if not (plan.attacks or plan.defences):
        usual += [Guarded] * bool(materials.stored_guard)
        if study.disco and not materials.stored_guard:
            materials.notes.append(
                "No guard was attacked, as the set has none for this router: see `clip-disco guard`."
            )
    rows = plan.defences or [kind.title() for kind in ([Undefended] if is_alone else usual)]
    defences: dict[str, Defence] = {}
    for row in dict.fromkeys([*rows, *([] if is_alone else extra), *own]):
        if row == UNNAMED and row not in study.models:
            raise DiscoError("defences: `model` is the one that --model names")
        defences[row] = study.models[row] if row in study.models else materials.built(row, own.get(row))
    on_particle = [row for row, defence in defences.items() if defence.network is study.undefended]
    if study.disco and not plan.baseline and on_particle:
        is_hardened = study.disco.particles.has_shared
        model = "the set's shared adapter, without hardening" if is_hardened else "particle 0 of this set"
        materials.notes.append(
            f"The model in {', '.join(on_particle)} is {model}. baseline=SET_DIR names a separately trained one."
        )
    return defences, materials.notes


class PlanMaterials:
    def __init__(self, study: Study, plan: Plan, cache: Cache) -> None:
        self._study, self._plan, self._cache = study, plan, cache
        self.undefended, self.votes = study.undefended, plan.noise.votes
        self.notes: list[str] = []

    @property
    def disco(self) -> Disco:
        assert self._study.disco
        return self._study.disco

    @property
    def served(self) -> Defence:
        """What a guard stands before: the set, or else the first model."""
        model = self._study.disco or next(iter(self._study.models.values()))
        if not model.gives_scores:
            raise DiscoError("defences: a guard needs a model that gives scores")
        return model

    @cached_property
    def stored_guard(self) -> Fitted | None:
        """Not under another router, for which it was not fitted."""
        folder = getattr(self._study.disco or next(iter(self._study.models.values())), "folder", None)
        return read_fitted(folder) if folder and not self._plan.router else None

    def guard_rules(self) -> GuardRules:
        if self.stored_guard:
            likeness = self.stored_guard.likeness
        else:
            with seeded(self._plan.seed):
                likeness = fit_likeness(self.served, self._honest_images())
            self.notes.append(f"The guard was fitted on {len(self._honest_images())} validation images.")
        self.notes.append(
            f"The guard allows {self._plan.guard.limit} near-duplicates. Its memory of {self._plan.guard.capacity:,} "
            f"queries starts with {len(likeness.traffic):,} honest ones."
        )
        return GuardRules(likeness, self._plan.guard, self._photos)

    def blacklight_rules(self) -> BlacklightRules:
        memory, images = Blacklight(self._plan.seed), self._honest_images()
        for image in (image for batch, _ in images for image in batch):
            memory.refuses(memory.fingerprint(image))
        return BlacklightRules(memory, fingerprint(images), self._photos)

    def _honest_images(self) -> Images:
        try:
            return self._study.validation()
        except DiscoError as error:
            raise DiscoError(f"defences: this guard needs validation images as its honest traffic.\n{error}") from None

    @cached_property
    def _photos(self) -> Tensor:
        """The attacker's own: the last of the held-out images, as the first are attacked."""
        images = self._study.images
        return torch.cat([pixels for pixels, _ in images.at([np.arange(len(images))[-ATTACKERS_PHOTOS:]])])

    def built(self, row: str, kind: type[Defence] | None) -> Defence:
        try:
            kind = kind or DEFENCES[row]
        except DiscoError as error:
            raise DiscoError(f"defences: {error}") from None
        if kind.needs_set and not self._study.disco:
            raise DiscoError(f"defences: {row} needs a SET_DIR")
        return kind.build(self).eval()

    def can_build(self, kind: type[NoiseSource]) -> bool:
        try:
            return self._given_level(kind) is not None or bool(len(self._study.validation()))
        except DiscoError:
            self.notes.append(f"{kind.title()} was left out, as there are no validation images to calibrate it on.")
            return False

    def calibrated(self, source: NoiseSource) -> Defence:
        if (level := self._given_level(type(source))) is not None:
            return source.with_strength(level)
        name, drops, validation = source.title(), self._plan.noise.drop, self._validation
        given: Any = drops.get(name) if isinstance(drops, dict) else drops  # type: ignore[call-overload]
        drop, silent = self._usual_drop if given is None else given, source.with_strength(0.0)
        found = self._remembered(name, silent, drop, lambda: asdict(validation.strongest(source, silent, drop)))
        self.notes.append(
            f"{name}: noise of {found['level']:.3g} costs {100 * found['drop']:.2f} points on "
            f"{validation.size} validation images, for an allowed {100 * drop:.2f}."
        )
        log.info(self.notes[-1])
        return source.with_strength(found["level"])

    def fitted(self, name: str, fit: Callable[[Iterable[tuple[Tensor, Tensor]]], float], default: float) -> float:
        try:
            batches = self._study.validation()
        except DiscoError:
            self.notes.append(f"{name} is {default:g}, as there are no validation images to fit it on.")
            return default
        return self._remembered("fitted", self.undefended, name, lambda: fit(batches))

    def _given_level(self, kind: type[Defence]) -> float | None:
        return getattr(self._plan.noise, kind.title().replace("-", "_"), None)

    @cached_property
    def _usual_drop(self) -> float:
        if not (disco := self._study.disco):
            return LEAST_DROP

        def own_drop() -> float:
            return accuracy_drop(self._validation.margins(disco.undefended()), self._validation.margins(disco))

        return max(LEAST_DROP, self._remembered("drop", disco, None, own_drop))

    @cached_property
    def _validation(self) -> Validation:
        try:
            images = self._study.validation()
        except DiscoError as error:
            raise DiscoError(
                f"The baseline defences are calibrated on validation images. Without any, give their levels, "
                f"as in noise.rnd=0.02.\n{error}"
            ) from None
        precision = resolve_precision(self._plan.precision, self._study.device)
        return as_validation(images, derive_seed(self._plan.seed, "calibration"), precision)

    def _remembered(self, name: str, defence: Defence, detail: Any, compute: Callable[[], Any]) -> Any:
        identity = self._cache.agreed(lambda: defence.identity(self._study.examples[0]))
        key = (identity, detail, fingerprint(self._study.validation()), self._plan.seed, self._plan.precision)
        return self._cache.remembered(name, key, compute)
