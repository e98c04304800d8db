"""What a plan studies: a set, other people's models or both, with the images and the attacker's surrogate."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from clip_disco import store
from clip_disco.config.study import HeldOutData
from clip_disco.data.batches import Batches
from clip_disco.data.images import Preprocess
from clip_disco.data.labelled import LabelledImages
from clip_disco.defences.base import Defence
from clip_disco.defences.disco import Disco, PublicBackbone
from clip_disco.defences.external import HALF_PRECISION, ExternalModel, ExternalSettings, preprocess_for
from clip_disco.defences.named import open_model
from clip_disco.defences.protected import Protected
from clip_disco.defences.remote import RemoteModel, is_url, shown_url
from clip_disco.errors import DiscoError
from clip_disco.evaluation.held_out import held_out_images, outside_images
from clip_disco.evaluation.images import ArrayBatches, Images
from clip_disco.evaluation.plan import Plan
from clip_disco.loading import is_saved, load, needs_model
from clip_disco.seeds import seeded

EXAMPLES = 8
UNNAMED = "model"  # the row of a lone model beside a set


@dataclass(frozen=True)
class Request:
    """What only a command line or a program can name, because it may be code. A plan file cannot."""

    saved: Path | Disco | Protected | None = None
    models: Mapping[str, Any] = field(default_factory=dict)  # by row: a name, a URL, a callable or a `Defence`
    defences: Mapping[str, type[Defence]] = field(default_factory=dict)
    surrogate: Any = None
    arrays: tuple[Any, Any] | None = None  # images and labels, in place of the plan's data
    validation_arrays: tuple[Any, Any] | None = None


@dataclass(frozen=True)
class Study:
    title: str
    classes: list[str]
    images: Images
    validation: Callable[[], Images]  # raises where there is none
    examples: tuple[Tensor, Tensor]
    undefended: Defence  # which the baselines wrap
    disco: Disco | None
    models: dict[str, Defence]  # the rows that need no building
    surrogate: Defence | None
    sets: list[Path]  # every saved folder that the figures depend on
    notes: list[str]

    @property
    def device(self) -> torch.device:
        return self.images.device


def model_rows(flags: Sequence[str]) -> dict[str, str]:
    """Each `--model` is `ROW=NAME`, or a name that also names its row."""
    rows = {}
    for flag in flags:
        named = re.fullmatch(r"([\w.-]+)=(.+)", flag)
        row, name = named.groups() if named else (UNNAMED if len(flags) == 1 else _title(flag), flag)
        if row in rows:
            raise DiscoError(f"--model: two models are named {row}. Tell them apart, as in --model other={row}")
        rows[row] = name
    return rows


def open_study(request: Request, plan: Plan, device: torch.device) -> Study:
    given, saved = dict(request.models), request.saved
    if isinstance(saved, Path):
        network = given.pop(next(iter(given))) if given and needs_model(saved) else None
        saved = load(saved, device=device, router=plan.router, pretrained=plan.pretrained, model=network)
    opened = {row: _opened(model, plan, device) for row, model in given.items()}
    first = saved or next(iter(opened.values()))
    classes, images, validation = _open_images(request, plan, first, device)
    examples = next(images.at(images.in_order(EXAMPLES)))
    if isinstance(first, Disco | Protected):
        first.checked(examples[0])

    models = {row: _fitted(model, classes, examples[0], plan.model, plan.batch_size) for row, model in opened.items()}
    notes = [HALF_PRECISION for model in models.values() if isinstance(model, ExternalModel) and model.is_half][:1]
    disco = saved if isinstance(saved, Disco) else None
    sets = [model.folder for model in (saved, *models.values()) if isinstance(model, Disco | Protected)]
    if isinstance(saved, Protected) and saved not in models.values():
        models = {"protected": saved} | models
    undefended = disco.first_particle() if disco else (saved or next(iter(models.values()))).network
    if plan.baseline:
        undefended = _other_set("baseline", plan.baseline, plan, classes, examples[0])
        sets.append(undefended.folder)
        if (count := undefended.particles.count) != 1:
            raise DiscoError(f"baseline: {plan.baseline} has {count} particles; train it with model.particles=1")
        undefended = undefended.first_particle()

    surrogate: Defence | None = None
    if request.surrogate is not None and plan.surrogate.set:
        raise DiscoError("Name one surrogate: --surrogate or surrogate=, not both")
    if request.surrogate is not None:
        opened_surrogate, name = _opened(request.surrogate, plan, device), _title(request.surrogate)
        surrogate = _fitted(opened_surrogate, classes, examples[0][:2], ExternalSettings(), plan.batch_size)
    elif name := plan.surrogate.set or "":
        other = _other_set("surrogate", name, plan, classes, examples[0])
        surrogate, sets = other.ensemble(), [*sets, other.folder]
    elif disco and disco.particles.public_model("fp32"):
        surrogate, name = PublicBackbone(disco.particles), "the public backbone with the set's head"
    notes += [f"The surrogate is {name}."] if surrogate else []
    title = _title(request.saved) if saved else ", ".join(map(_title, given.values()))
    folders = [folder for folder in sets if folder]
    return Study(title, classes, images, validation, examples, undefended, disco, models, surrogate, folders, notes)


def _title(model: Any) -> str:
    if isinstance(model, str | Path):
        return shown_url(str(model)) if is_url(model) else str(model)
    return str(getattr(model, "folder", None) or getattr(model, "__name__", type(model).__name__))


def _opened(model: Any, plan: Plan, device: torch.device) -> Any:
    if isinstance(model, str | Path) and is_saved(Path(model).expanduser()):
        return load(Path(model), device=device, pretrained=plan.pretrained)
    return model if is_url(model) or isinstance(model, Defence) else open_model(model, device)


def _open_images(
    request: Request, plan: Plan, first: Any, device: torch.device
) -> tuple[list[str], Images, Callable[[], Images]]:
    """The first model decides the classes and the pixels, if it says what it wants."""
    first = first if hasattr(first, "classes") or not isinstance(first, Defence) else first.network
    own = getattr(first, "classes", None)
    classes, data = None if own is None else list(map(str, own)), plan.data
    if isinstance(first, Protected) and not data.source:
        data = first.data.model_copy(update={"split": data.split})

    def read(wanted: HeldOutData) -> LabelledImages:
        if isinstance(first, Disco) and first.folder:
            return held_out_images(store.read_manifest(first.folder), wanted)
        return outside_images(wanted, classes)[0]

    @cache
    def validation() -> Images:
        if request.validation_arrays:
            return ArrayBatches(*request.validation_arrays, device)
        # Images that are all for testing leave the validating to the set's own data.
        wanted = (HeldOutData() if data.split == "all" else data).model_copy(update={"split": "validation"})
        return Batches(read(wanted).first(plan.noise.images), preprocess(), device, keep=True)

    def preprocess() -> Preprocess:
        return first.preprocess if isinstance(first, Disco | Protected) else preprocess_for(first, plan.model)

    if request.arrays:
        arrays = ArrayBatches(*request.arrays, device)
        return classes or [], arrays, validation
    test, classes = outside_images(data, None) if classes is None else (read(data), classes)
    return classes, Batches(test, preprocess(), device), validation


def _fitted(model: Any, classes: list[str], examples: Tensor, settings: ExternalSettings, batch_size: int) -> Defence:
    """As a defence that answers about these classes and pixels."""
    if is_url(model):
        if not classes:
            raise DiscoError("A server answers with the names of classes, so its data must be a source that has them")
        model = RemoteModel(model, classes, settings.max_requests)
    wanted = getattr(model, "preprocess", None)
    if isinstance(wanted, Preprocess) and wanted.shape != examples.shape[1:] and not settings.image_size:
        raise DiscoError(f"One model takes {wanted.shape} images, but these are {tuple(examples.shape[1:])}")
    if isinstance(model, Defence):
        if classes and list(getattr(model, "classes", classes)) != classes:
            raise DiscoError("The sets and defences that are compared must have the same classes, in the same order")
        return model
    with seeded(0):
        external = ExternalModel(model, examples, settings, batch_size, classes or None)
    if classes and external.class_count not in (None, len(classes)) and not isinstance(model, RemoteModel):
        raise DiscoError(
            f"The model gives {external.class_count} scores, but the data has {len(classes)} classes. "
            f"Give the model an attribute `classes`, with their names in the order of its scores."
        )
    return external


def _other_set(key: str, folder: str, plan: Plan, classes: list[str], examples: Tensor) -> Any:
    other = load(folder, device=examples.device, pretrained=plan.pretrained)
    if not isinstance(other, Disco) or other.classes != classes or other.preprocess.shape != examples.shape[1:]:
        raise DiscoError(f"{key}: {folder} has other classes or preprocessing than the attacked model")
    return other
