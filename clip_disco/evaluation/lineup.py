"""Build a plan's defences, with their noise calibrated on validation images."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from clip_disco.calibration import accuracy_drop, calibrate, drawn_margins, draws_for
from clip_disco.config.plan import ON_THE_BASELINE, DefenceName
from clip_disco.data.batches import Batches
from clip_disco.defences.aaa import Aaa, fit_temperature
from clip_disco.defences.base import Classifier, Defence
from clip_disco.defences.noise import FeatureNoise, InputNoise, RegionVote
from clip_disco.defences.routed import Routed, ensemble
from clip_disco.errors import DiscoError
from clip_disco.evaluation.saved_work import SavedWork
from clip_disco.evaluation.subject import Subject
from clip_disco.hardware import resolve_precision
from clip_disco.routing import SubsetRouter
from clip_disco.seeds import derive_seed
from clip_disco.terminal import progress_bar

log = logging.getLogger(__name__)

LEAST_DROP = 0.01
# Where the search for a level starts, and its limits.
PIXEL_NOISE, FEATURE_NOISE = (0.02, 1e-4, 1.0), (0.02, 1e-5, 100.0)


class Lineup:
    def __init__(self, subject: Subject, work: SavedWork) -> None:
        self.subject, self.plan, self.work = subject, subject.plan, work
        self.notes: list[str] = []
        usual: list[DefenceName] = ["single", "ensemble", "disco"] if subject.disco else ["single"]
        names = list(self.plan.defences or usual)
        if subject.disco and subject.outside and "model" not in names:
            names.append("model")
        if not subject.disco and (needy := [name for name in names if name not in (*ON_THE_BASELINE, "model")]):
            raise DiscoError(f"defences: {needy[0]} needs a SET_DIR")
        if subject.disco and not self.plan.baseline and (alone := [name for name in names if name in ON_THE_BASELINE]):
            self.notes.append(
                f"The model in {', '.join(alone)} is particle 0 of this set. "
                f"baseline=SET_DIR names a separately trained one."
            )
        self.defences: dict[str, Defence] = {name: self._build(name) for name in names}

    def _build(self, name: DefenceName) -> Defence:
        subject, base = self.subject, self.subject.base
        match name:
            case "single":
                return base
            case "model":
                if not subject.outside:
                    raise DiscoError("defences: `model` is the one that --model names")
                return subject.outside
            case "rnd":
                return self._noisy(name, base, InputNoise, PIXEL_NOISE)
            case "rf":
                return self._noisy(name, base, FeatureNoise, FEATURE_NOISE)
            case "rbc":
                return self._noisy(name, base, partial(RegionVote, votes=self.plan.noise.votes), PIXEL_NOISE)
            case "aaa" | "aaa-sine":
                return Aaa(base, name == "aaa-sine", self._temperature)
        disco = subject.disco
        assert disco
        match name:
            case "ensemble":
                return ensemble(disco.particles)
            case "disco-subset":
                return Routed(
                    disco.particles, SubsetRouter(disco.routes.particles, disco.routes.size, disco.routes.replacement)
                )
            case "disco-rnd":
                return self._noisy(name, disco, InputNoise, PIXEL_NOISE)
        return disco

    def _noisy(self, name: str, inner: Classifier, kind: Callable[..., Defence], limits: tuple[float, ...]) -> Defence:
        def at(level: float) -> Defence:
            return kind(inner, level, self.subject.device)

        if (level := getattr(self.plan.noise, name.replace("-", "_"))) is not None:
            return at(level)
        drops: Any = self.plan.noise.drop
        if (target := drops.get(name) if isinstance(drops, dict) else drops) is None:
            target = self._usual_drop

        def search() -> dict[str, float]:
            clean = self._margins(at(0.0), name)
            return asdict(
                calibrate(lambda level: accuracy_drop(clean, self._margins(at(level), name)), target, *limits)
            )

        found = self.work.remembered(name, (*self._key, target, inner.settings(), self.plan.noise.votes), search)
        self.notes.append(
            f"{name}: noise of {found['level']:.3g} costs {100 * found['drop']:.2f} points on "
            f"{len(self._validation)} validation images, for an allowed {100 * target:.2f}."
        )
        log.info(self.notes[-1])
        return at(found["level"])

    @cached_property
    def _usual_drop(self) -> float:
        disco = self.subject.disco
        if not disco:
            return LEAST_DROP

        def own_drop() -> float:
            return accuracy_drop(self._margins(ensemble(disco.particles), "ensemble"), self._margins(disco, "disco"))

        return max(LEAST_DROP, self.work.remembered("drop", (*self._key, disco.settings()), own_drop))

    @cached_property
    def _temperature(self) -> float:
        base = self.subject.base.variant(0)
        if not base.gives_scores:
            raise DiscoError("defences: aaa bends scores, and this model gives only labels")
        try:
            batches = self._validation
        except DiscoError:
            self.notes.append("aaa has no validation images to calibrate on, and uses temperature 1.")
            return 1.0

        def fit() -> float:
            logits, labels = zip(*((base.answers(images, 1)[0], labels) for images, labels in batches), strict=True)
            return fit_temperature(torch.cat(logits), torch.cat(labels))

        return self.work.remembered("temperature", self._key, fit)

    @cached_property
    def _validation(self) -> Batches:
        return Batches(self.subject.validation(), self.subject.preprocess, self.subject.device, keep=True)

    @cached_property
    def _key(self) -> tuple:
        return self.subject.identity, self._validation.images.fingerprint(), self.plan.seed, self.plan.precision

    def _margins(self, defence: Defence, name: str) -> Tensor:
        """On the validation images, with the same draws at every call."""
        precision = resolve_precision(self.plan.precision, self.subject.device)
        judge = defence.variant(derive_seed(self.plan.seed, "calibration"), precision)
        draws, margins = draws_for(len(self._validation)) if judge.is_random else 1, []
        with progress_bar(f"calibrating {name}", len(self._validation), "image", leave=False) as bar:
            for images, labels in self._validation:
                margins.append(drawn_margins(partial(judge.answers, images), labels, draws))
                bar.update(len(images))
        return torch.cat(margins, dim=1)
