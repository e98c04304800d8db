"""What each part of the default defence adds: subsets, SVGD's repulsion, views and hardening.

    python benchmarks/ablation.py DATA runs/ablation --pixels 128

Every row meets `evolution-linf` on the same validation images. The mean margin after the attack tells rows apart on far
fewer images than the robust accuracy does. Fewer `--pixels` make ViT-B/32 faster, and less accurate.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import open_clip
import torch
from safetensors.torch import save_file

import clip_disco
from clip_disco import store
from clip_disco.answers import margin
from clip_disco.config.study import HeldOutData
from clip_disco.data.batches import Batches
from clip_disco.evaluation.held_out import held_out_images
from clip_disco.hardware import default_device
from clip_disco.intervals import accuracy_estimate
from clip_disco.models.identity import LOCAL, LOCAL_WEIGHTS
from clip_disco.terminal import print_table

BACKBONE = "ViT-B-32-quickgelu"
SETS: dict[str, dict[str, Any]] = {
    "default": {},
    "no_repulsion": {"train.svgd.repulsion": 0},
    "one_adapter": {"model.particles": 1, "model.lora": {"rank": 20, "alpha": 16}, "train.hardening.passes": 3},
}
ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    "No defence": ("default", {"strength": 0}),
    "Views alone": ("default", {"strength": 0.25}),
    "The default": ("default", {}),
    "Without views": ("default", {"views": None}),
    "Without subsets: all five adapters in every layer": ("default", {"size": 5}),
    "Without the repulsion": ("no_repulsion", {}),
    "One hardened adapter of rank 20, with views": ("one_adapter", {}),
}
DRAWS = 10


def resized_backbone(folder: Path, pixels: int) -> str:
    if not (folder / LOCAL_WEIGHTS).is_file():
        clip = open_clip.create_model(BACKBONE, pretrained="openai", force_image_size=pixels)
        config = open_clip.get_model_config(BACKBONE)
        config["vision_cfg"]["image_size"] = pixels
        folder.mkdir(parents=True, exist_ok=True)
        settings = {"model_cfg": config, "preprocess_cfg": open_clip.get_model_preprocess_cfg(clip)}
        (folder / "open_clip_config.json").write_text(json.dumps(settings))
        save_file({name: tensor.contiguous() for name, tensor in clip.state_dict().items()}, folder / LOCAL_WEIGHTS)
    return f"{LOCAL}{folder}"


def served(folder: Path, row: str) -> Any:
    name, router = ROWS[row]
    model = clip_disco.load(folder / name, router=router, seed=0, device=default_device())
    return model.around(model.first_particle(), torch.empty(0)).variant(0) if row == "Views alone" else model


@torch.no_grad()
def measure(folder: Path, options: argparse.Namespace) -> list[list[Any]]:
    manifest = store.read_manifest(folder / "default")
    validation = held_out_images(manifest, HeldOutData(split="validation")).first(options.clean_images)
    batches = Batches(validation, manifest.preprocess, default_device(), keep=True)
    images, labels = map(torch.cat, zip(*batches, strict=True))
    models = {row: served(folder, row) for row in ROWS}
    clean = {row: model.accuracy(images, labels, 1) for row, model in models.items()}
    chosen = torch.stack(list(clean.values())).all(0).nonzero().flatten()[: options.images]
    images, labels, rows = images[chosen], labels[chosen], []
    for row, model in models.items():
        found = clip_disco.evaluate(
            model, images, labels, attack="evolution-linf", queries=options.queries, draws=DRAWS
        )
        before, after = (margin(model.answers(batch, DRAWS), labels) for batch in (images, found.adversarial))
        figures = [f"{value:.2f}" for value in (before.std(0).mean(), before.mean(), after.mean())]
        rows.append([row, accuracy_estimate(clean[row]), *figures, accuracy_estimate(found.scores)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("folder", type=Path)
    sizes = {"pixels": 224, "train-images": 1500, "clean-images": 250, "images": 16, "queries": 1000}
    for flag, default in sizes.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    options = parser.parse_args()
    keys = {"model.backbone": resized_backbone(options.folder / "backbone", options.pixels), "router.strength": 1}
    keys |= {"data": {"source": options.source, "train_images": options.train_images, "test_images": 0}}
    for name, changes in SETS.items():
        clip_disco.finetune("imagenet_clip", output_dir=options.folder / name, train={"epochs": 1}, **keys, **changes)
    header = ["Defence", "Clean", "Noise on the margin", "Mean margin", "After the attack", "Robust"]
    print_table(
        f"l∞ 0.05, {options.queries} queries, {options.images} images", header, measure(options.folder, options)
    )


if __name__ == "__main__":
    main()
