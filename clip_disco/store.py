"""Save and load a set: one safetensors file and one JSON file. docs/set-format.md describes both."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor

from clip_disco.config.earlier import upgrade_stored
from clip_disco.config.reading import Settings, validate
from clip_disco.config.recipe import AdapterModel, CnnModel, Recipe
from clip_disco.data.images import Preprocess
from clip_disco.data.seen import SeenImages
from clip_disco.errors import DiscoError
from clip_disco.files import write_atomically
from clip_disco.models.adapters import AdapterParticles
from clip_disco.models.base import Particles
from clip_disco.models.cnn import CnnParticles
from clip_disco.models.head import Head
from clip_disco.models.identity import LOCAL, Backbone, BackboneIdentity, PlainLayout
from clip_disco.models.plain_tower import open_plain, plain_layout
from clip_disco.models.tower import Tower

FORMAT_VERSION = 4
MANIFEST, WEIGHTS, METRICS = "set.json", "particles.safetensors", "metrics.jsonl"
GUARD = "guard.safetensors"
# Two files cannot be replaced in one step. Until the new manifest is in place, the old one finds its weights here.
OLD_WEIGHTS = "particles.old.safetensors"
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")


class Manifest(Settings):
    format_version: int = FORMAT_VERSION
    recipe: Recipe
    classes: list[str]
    preprocess: Preprocess
    backbone: BackboneIdentity | None
    plain: PlainLayout | None = None  # where the backbone can be opened without open_clip
    data_digest: str
    weights_sha256: str
    seen: SeenImages | None = None  # without it, the images were divided by their order, as in versions 1 and 2
    retired: dict[str, Any] = Field(default={})  # sections of `train` that only earlier releases had


def stored_state(particles: Particles, recipe: Recipe) -> dict[str, Tensor]:
    """The tensors as they go to disk."""
    on_backbone = isinstance(recipe.model, AdapterModel)
    # Half precision keeps adapters and head under 1% of the backbone. Batch-norm statistics could overflow it.
    return {
        name: (tensor.half() if on_backbone and tensor.ndim else tensor).cpu().contiguous()
        for name, tensor in particles.own_state().items()
    }


def save_set(
    folder: Path, particles: Particles, recipe: Recipe, data_digest: str, seen: SeenImages | None = None
) -> None:
    state = stored_state(particles, recipe)
    if broken := [name for name, tensor in state.items() if not tensor.isfinite().all()]:
        raise DiscoError(f"Training diverged: {broken[0]} is not finite. Nothing was saved; lower train.lr.")
    weights = safetensors.torch.save(state)
    manifest = Manifest(
        recipe=recipe.settled(),
        classes=particles.classes,
        preprocess=particles.preprocess,
        backbone=getattr(particles, "identity", None),
        plain=plain_layout(particles.tower, particles.repository) if isinstance(particles, AdapterParticles) else None,
        data_digest=data_digest,
        weights_sha256=hashlib.sha256(weights).hexdigest(),
        seen=seen,
    )

    def keep_old_weights() -> None:
        with suppress(DiscoError):
            _matching_weights(folder, read_manifest(folder))[0].replace(folder / OLD_WEIGHTS)

    contents = {folder / WEIGHTS: weights, folder / MANIFEST: manifest_text(manifest).encode()}
    write_atomically(contents, keep_old_weights)
    (folder / OLD_WEIGHTS).unlink(missing_ok=True)


def manifest_text(manifest: Manifest) -> str:
    """In today's format, whichever it was read from."""
    return manifest.changed({"format_version": FORMAT_VERSION}).model_dump_json(indent=1)


def locate(location: str | Path) -> Path:
    """A folder as it is, or the downloaded copy of a set on the Hugging Face Hub."""
    folder = Path(location).expanduser()
    # A slip such as runs/dmeo must not fetch a stranger's set.
    if isinstance(location, Path) or not HUB_NAME.fullmatch(location) or Path(folder.parts[0]).exists():
        return folder
    name, _, revision = location.partition("@")
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision or None, allow_patterns=[MANIFEST, WEIGHTS, GUARD]
            )
        )
    except Exception as error:  # the Hub client passes on the errors of its HTTP library
        raise DiscoError(f"{location} is not a folder, and did not load from the Hugging Face Hub: {error}") from None


def read_manifest(folder: Path, name: str = MANIFEST) -> Manifest:
    path = folder / name
    if not path.is_file():
        raise DiscoError(f"{folder} is not a trained set: it has no {MANIFEST}")
    try:
        values = json.loads(path.read_bytes())
        if (version := values["format_version"]) in (1, 2, 3):
            values["retired"] = upgrade_stored(values["recipe"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DiscoError(f"{path} is damaged: {error!r}") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise DiscoError(f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}. Upgrade it.")
    try:
        return validate(Manifest, values)
    except DiscoError as error:
        raise DiscoError(f"{path} is damaged: {error}") from None


def read_weights(folder: Path, manifest: Manifest) -> dict[str, Tensor]:
    return safetensors.torch.load(weights_bytes(folder, manifest))


def weights_bytes(folder: Path, manifest: Manifest) -> bytes:
    return _matching_weights(folder, manifest)[1]


def _matching_weights(folder: Path, manifest: Manifest) -> tuple[Path, bytes]:
    for path in filter(Path.is_file, (folder / WEIGHTS, folder / OLD_WEIGHTS)):
        if hashlib.sha256(weights := path.read_bytes()).hexdigest() == manifest.weights_sha256:
            return path, weights
    if not (folder / WEIGHTS).is_file():
        raise DiscoError(f"{folder / WEIGHTS} is missing")
    raise DiscoError(f"{folder / WEIGHTS} is cut short or altered: its checksum is not the one in {MANIFEST}")


def load_particles(folder: Path, manifest: Manifest, pretrained: str | None = None) -> Particles:
    """`pretrained` says where the backbone's weights are now: a tag, a file or an open_clip folder."""
    state = read_weights(folder, manifest)
    model = manifest.recipe.model
    with torch.random.fork_rng(devices=[]):  # loading leaves the host program's random stream alone
        if isinstance(model, CnnModel):
            particles: Particles = CnnParticles(model, manifest.classes)
            particles.preprocess = manifest.preprocess
        else:
            particles = empty_adapters(manifest, state, pretrained)
    shapes = {name: tensor.shape for name, tensor in particles.own_state().items()}
    if shapes != {name: tensor.shape for name, tensor in state.items()}:
        raise DiscoError(f"{folder / WEIGHTS} does not hold the model that {MANIFEST} describes")
    particles.load_own_state(state)
    particles.folder = folder
    return particles.eval().requires_grad_(False)


def has_shared(state: dict[str, Tensor]) -> bool:
    return any(name.startswith("shared.") for name in state)


def trained_steps(folder: Path) -> int | None:
    """How many steps the set's log records, if it is still there."""
    with suppress(OSError, ValueError, KeyError), (folder / METRICS).open(encoding="utf-8") as log:
        return sum(json.loads(line)["event"] == "step" for line in log) or None
    return None


def with_pretrained(model: Any, pretrained: str | None) -> Any:
    """A recipe's model, with its backbone's weights where they are now."""
    if not isinstance(model, AdapterModel):
        return model
    from clip_disco.models.backbone import with_absolute_paths  # imports open_clip

    if pretrained:
        pretrained = str(Path(pretrained).expanduser())
        if ":" in model.backbone and not Path(pretrained).is_dir():
            raise DiscoError(f"pretrained: the backbone {model.backbone} brings its own weights, so name its folder")
        moved = {"backbone": LOCAL + pretrained} if Path(pretrained).is_dir() else {"pretrained": pretrained}
        model = model.model_copy(update=moved)
    return with_absolute_paths(model)  # an export's start with ~


def empty_adapters(manifest: Manifest, state: dict[str, Tensor], pretrained: str | None) -> Particles:
    """On the manifest's backbone, with a head of the shape of the one in `state`."""
    model = manifest.recipe.model
    if not isinstance(model, AdapterModel) or manifest.backbone is None or "head.weight" not in state:
        raise DiscoError(f"{MANIFEST} describes adapters, but the set has no backbone fingerprint or no head")
    plain = None if pretrained else manifest.plain
    tower: Tower | None = open_plain(model, plain, manifest.backbone) if plain else None
    repository = plain.repository if plain else None
    if tower is None:
        from clip_disco.models.backbone import load_backbone  # open_clip takes seconds to import

        loaded = load_backbone(with_pretrained(model, pretrained))
        manifest.backbone.check_same(loaded.identity)
        tower, repository = loaded.tower, None if pretrained else loaded.repository
    # Weights from a bare file come without their tag's preprocessing, so the recorded one stands.
    backbone = Backbone(model.backbone, None, tower, manifest.preprocess, manifest.backbone, repository)
    head = Head(torch.empty(len(manifest.classes), state["head.weight"].shape[-1]), scale=1.0)
    return AdapterParticles(backbone, model, manifest.classes, head, has_shared(state))
