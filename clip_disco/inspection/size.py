"""Parameters and storage (the paper's Tables 9 and 11), read from the set's files alone."""

from pathlib import Path
from typing import Any

from clip_disco import store
from clip_disco.terminal import print_table

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")  # stored, but not trained
FP32_BYTES = 4


def measure_size(folder: Path, manifest: store.Manifest) -> dict[str, Any]:
    counts = {name: tensor.numel() for name, tensor in store.read_weights(folder, manifest).items()}
    in_head = sum(count for name, count in counts.items() if name == "head.weight")
    shared = sum(count for name, count in counts.items() if name.startswith("shared."))
    trained = [name for name in counts if not name.startswith(("head.", "shared.")) and not name.endswith(STATISTICS)]
    own = sum(counts[name] for name in trained)
    size: dict[str, Any] = {
        "particles": manifest.recipe.model.particles,
        "particle_parameters": own,
        "shared_parameters": shared,
        "head_parameters": in_head,
        "bytes": (folder / store.MANIFEST).stat().st_size + len(store.weights_bytes(folder, manifest)),
        "overhead": {},
    }
    if backbone := manifest.backbone:
        wholes = {"checkpoint": backbone.checkpoint_parameters, "image tower": backbone.tower_parameters}
        for name, parameters in wholes.items():
            size["overhead"][name] = {
                "parameters": parameters,
                "bytes": parameters * FP32_BYTES,
                "parameter_share": (own + shared) / parameters,
                "storage_share": size["bytes"] / (parameters * FP32_BYTES),
            }
    return size


def print_size(size: dict[str, Any]) -> None:
    count, own = size["particles"], size["particle_parameters"]
    rows = [["One particle", f"{own // count:,}"], [f"All {count} particles", f"{own:,}"]]
    if size["shared_parameters"]:
        rows.append(["Shared adapter", f"{size['shared_parameters']:,}"])
    if size["head_parameters"]:
        rows.append(["Shared head", f"{size['head_parameters']:,}"])
    print_table("Size", ["Part", "Parameters"], rows, [f"The whole set takes {size['bytes'] / 1e6:.2f} MB on disk."])
    if size["overhead"]:
        header = ["Against the", "Parameters", "MB in fp32", "Adapters' parameters", "Set on disk"]
        overheads = [
            [
                name,
                f"{whole['parameters']:,}",
                f"{whole['bytes'] / 1e6:.1f}",
                f"+{whole['parameter_share']:.2%}",
                f"+{whole['storage_share']:.2%}",
            ]
            for name, whole in size["overhead"].items()
        ]
        print_table("Overhead", header, overheads)
