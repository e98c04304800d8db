"""What a plan studies: a set, an outside model, or both, with the test images and the attacker's surrogate."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from accelerate.utils import set_seed
from torch import Tensor

from clip_disco import store
from clip_disco.answers import Model
from clip_disco.config.plan import HeldOutData, Plan
from clip_disco.config.recipe import AdapterModel
from clip_disco.data.batches import Batches
from clip_disco.data.images import Preprocess
from clip_disco.data.labelled import LabelledImages
from clip_disco.defences.base import Classifier
from clip_disco.defences.disco import load
from clip_disco.defences.foreign import COARSE_SCORES, Foreign
from clip_disco.defences.outside import OutsideModel, load_outside
from clip_disco.defences.routed import Routed, ensemble, single
from clip_disco.errors import DiscoError
from clip_disco.evaluation.held_out import held_out_images, outside_images
from clip_disco.evaluation.saved_work import digest
from clip_disco.particles.base import Particles

EXAMPLES = 8


@dataclass(frozen=True)
class Names:
    """What the command line names. A plan file cannot name the two models, as a factory is code."""

    set_dir: Path | None
    model: str | None = None
    surrogate: str | None = None


@dataclass
class Subject:
    plan: Plan
    device: torch.device
    images: LabelledImages
    classes: list[str]
    preprocess: Preprocess
    manifest: store.Manifest | None = None
    disco: Routed | None = None
    baseline: Routed | None = None
    outside: Foreign | None = None
    surrogate: Model | None = None
    identity: list[str] = field(default_factory=list)  # changes whenever one of the models does
    notes: list[str] = field(default_factory=list)

    @property
    def base(self) -> Classifier:
        """The undefended model, which the baseline defences wrap."""
        base = self.baseline or self.outside
        assert base
        return base

    def examples(self) -> tuple[Tensor, Tensor]:
        batches = Batches(self.images, self.preprocess, self.device)
        return next(batches.at(batches.in_order(EXAMPLES)))

    def validation(self) -> LabelledImages:
        data = self.plan.data
        # Images that are all for testing leave the validating to the set's own data.
        wanted = (HeldOutData() if data.split == "all" else data).model_copy(update={"split": "validation"})
        try:
            if self.manifest:
                return held_out_images(self.manifest, wanted).first(self.plan.noise.images)
            return outside_images(wanted, self.classes)[0].first(self.plan.noise.images)
        except DiscoError as error:
            raise DiscoError(
                f"The baseline defences are calibrated on validation images. Without any, give their levels, "
                f"as in noise.rnd=0.02.\n{error}"
            ) from None


def open_subject(names: Names, plan: Plan, device: torch.device) -> Subject:
    if names.set_dir:
        subject = _open_set(names.set_dir, plan, device)
        if names.model:
            _add_outside(subject, _fitted(load_outside(names.model, device), subject))
    else:
        assert names.model
        model = load_outside(names.model, device)
        images, classes = outside_images(plan.data, model.classes)
        subject = Subject(plan, device, images, classes, _preprocess(model, plan))
        _add_outside(subject, model)
    _add_surrogate(subject, names.surrogate)
    return subject


def _open_set(set_dir: Path, plan: Plan, device: torch.device) -> Subject:
    manifest = store.read_manifest(set_dir)
    images = held_out_images(manifest, plan.data)
    model = load(set_dir, device=device, router=plan.router, pretrained=plan.pretrained)
    subject = Subject(
        plan, device, images, model.classes, model.preprocess, manifest, Routed(model.particles, model.router)
    )
    subject.identity += [manifest.weights_sha256, str(manifest.backbone)]
    alone = _other_set(subject, "baseline", plan.baseline) if plan.baseline else model.particles
    if plan.baseline and alone.count != 1:
        raise DiscoError(f"baseline: {plan.baseline} has {alone.count} particles; train it with model.particles=1")
    subject.baseline = single(alone)
    return subject


def _other_set(subject: Subject, key: str, folder: str) -> Particles:
    other = load(folder, device=subject.device, pretrained=subject.plan.pretrained)
    if (other.classes, other.preprocess) != (subject.classes, subject.preprocess):
        raise DiscoError(f"{key}: {folder} has other classes or preprocessing than the attacked model")
    subject.identity += [key, store.read_manifest(store.locate(folder)).weights_sha256]
    return other.particles


def _preprocess(model: OutsideModel, plan: Plan) -> Preprocess:
    if size := plan.model.image_size:
        return Preprocess(size=(size, size) if isinstance(size, int) else size, greyscale=plan.model.greyscale)
    if not model.preprocess:
        raise DiscoError(f"model.image_size: must be set to the size of the images that {model.name} takes")
    return model.preprocess


def _fitted(model: OutsideModel, subject: Subject) -> OutsideModel:
    if model.preprocess and model.preprocess.shape != subject.preprocess.shape:
        raise DiscoError(
            f"{model.name} takes {model.preprocess.shape} images, but these are {subject.preprocess.shape}"
        )
    return model.for_classes(subject.classes)


def _add_outside(subject: Subject, model: OutsideModel) -> None:
    plan, (examples, _) = subject.plan, subject.examples()
    set_seed(0)
    outside = subject.outside = Foreign(model.model, plan.model.output, examples, plan.batch_size, plan.model.is_random)
    if outside.classes not in (None, len(subject.classes)):
        raise DiscoError(
            f"{model.name} gives {outside.classes} scores, but the data has {len(subject.classes)} classes. "
            f"Give the model an attribute `classes`, with their names in the order of its scores."
        )
    # Its answers stand in for whatever else decides them. Answers that no seed repeats are never resumed from.
    answers = outside.answer(torch.cat([examples, torch.rand_like(examples)]))
    subject.identity += [model.digest, plan.model.model_dump_json(), digest(answers)]
    if outside.is_coarse:
        subject.notes.append(COARSE_SCORES)


def _add_surrogate(subject: Subject, name: str | None) -> None:
    folder = subject.plan.surrogate
    if name and folder:
        raise DiscoError("Name one surrogate: --surrogate or surrogate=, not both")
    if name:
        model = _fitted(load_outside(name, subject.device), subject)
        subject.surrogate = model.model
        subject.identity.append(model.digest)
    elif folder:
        together = ensemble(_other_set(subject, "surrogate", folder))
        subject.surrogate = lambda images: together.answers(images, 1)[0]
    elif subject.disco and subject.manifest and isinstance(recipe_model := subject.manifest.recipe.model, AdapterModel):
        subject.surrogate = subject.disco.particles.public_model("fp32")
        name = f"the public backbone with the {'trained' if recipe_model.head.trainable else 'zero-shot'} head"
    subject.notes.append(
        f"The surrogate is {name or folder}."
        if subject.surrogate
        else "There is no surrogate, so transfer was not measured. surrogate=SET_DIR or --surrogate names one."
    )
