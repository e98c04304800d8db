"""The `inspect` command."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from clip_disco import store
from clip_disco.config.study import Inspection
from clip_disco.data.batches import Batches
from clip_disco.data.labelled import LabelledImages
from clip_disco.errors import DiscoError
from clip_disco.evaluation.held_out import held_out_images
from clip_disco.files import write_atomically
from clip_disco.guard.confidence import ASKS
from clip_disco.hardware import default_device
from clip_disco.inspection.plots import plot_confusion, plot_diversity, plot_regions
from clip_disco.inspection.regions import decision_regions
from clip_disco.inspection.size import measure_size, print_size
from clip_disco.inspection.survey import Survey, survey
from clip_disco.loading import load
from clip_disco.terminal import print_table

log = logging.getLogger(__name__)

MOST_LISTED_CLASSES = 20
ACCURACY = "Accuracy (95% interval)"


def inspect_set(set_dir: Path, settings: Inspection) -> None:
    manifest = store.read_manifest(set_dir)
    contents: dict[str, Any] = {"size": measure_size(set_dir, manifest)}
    print_size(contents["size"])
    if settings.images == 0:
        return
    try:
        images = held_out_images(manifest, settings.data).first(settings.images)
    except DiscoError as error:
        if settings.data.model_fields_set:
            raise
        log.warning("Accuracy and diversity were not measured. %s", error)
        return
    if settings.region_image >= len(images):
        raise DiscoError(f"region_image is {settings.region_image}, but there are only {len(images)} images")
    folder = Path(settings.output_dir).expanduser() if settings.output_dir else set_dir / "inspect"
    folder.mkdir(parents=True, exist_ok=True)
    contents |= {"split": settings.data.split, **asdict(_study(set_dir, manifest, settings, images, folder))}
    write_atomically({folder / "inspection.json": json.dumps(contents).encode()})
    print(f"Figures and pictures are in {folder}")


def _study(
    set_dir: Path, manifest: store.Manifest, settings: Inspection, images: LabelledImages, folder: Path
) -> Survey:
    device = default_device()
    model = load(set_dir, device=device, seed=settings.seed, router=settings.router, pretrained=settings.pretrained)
    batches = Batches(images, model.preprocess, device)
    found = survey(model, batches, settings.draws, settings.seed)
    images = images.take(batches.readable())
    _print_survey(found, settings)
    plot_diversity(found, folder / "diversity.png")
    plot_confusion(found, model.classes, folder / "confusion.png")
    usual_steps = 16 if manifest.backbone and device.type == "cpu" else 46  # both put a grid point on the image
    steps = usual_steps if settings.region_steps is None else settings.region_steps
    if steps and (regions := decision_regions(model, images, min(settings.region_image, len(images) - 1), steps)):
        plot_regions(regions, model.classes, folder / "regions.png")
    elif steps:
        log.warning("No decision regions: they need two images of other classes")
    return found


def _print_survey(found: Survey, settings: Inspection) -> None:
    left_out = [f"{len(found.unreadable)} unreadable images were left out."] if found.unreadable else []
    changes = f"Within {ASKS} asks, the label changes for {found.label_changes} of the images."
    whole = [[f"Disco, {found.router}", found.accuracy], ["All particles", found.ensemble_accuracy]]
    print_table(f"On {found.images} {settings.data.split} images", ["Model", ACCURACY], whole, [changes, *left_out])
    particles = zip(found.particle_accuracy, found.js_from_ensemble, strict=True)
    print_table(
        "Each particle",
        ["Particle", ACCURACY, "Jensen-Shannon against all (nats)"],
        [[index, accuracy, f"{divergence:.5f}"] for index, (accuracy, divergence) in enumerate(particles)],
    )
    print_table(
        "Random subsets",
        ["Size", ACCURACY, "From"],
        [
            [row.size, row.accuracy, "every subset" if row.exact else f"{settings.draws} draws"]
            for row in found.subset_accuracy
        ],
    )
    rows = [(row.name, row.images, row.accuracy) for row in found.class_accuracy if row.accuracy is not None]
    title = "Each class"
    if len(rows) > MOST_LISTED_CLASSES:
        title = f"The {MOST_LISTED_CLASSES} least accurate classes"
        rows = sorted(rows, key=lambda row: row[2])[:MOST_LISTED_CLASSES]
    print_table(title, ["Class", "Images", "Accuracy"], [[name, size, f"{share:.1%}"] for name, size, share in rows])
