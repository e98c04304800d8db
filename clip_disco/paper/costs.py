"""What a set costs beside a single model: training time, weights, disk, and the time of one answer."""

import json
import statistics
import timeit
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from clip_disco import store
from clip_disco.defences.base import Defence
from clip_disco.defences.noise import FeatureNoise, InputNoise
from clip_disco.hardware import default_device
from clip_disco.loading import load
from clip_disco.paper.steps import Measurement
from clip_disco.reports.tables import Table

ANSWERS = 21
ANY_NOISE = 0.01  # its level does not change its cost


@torch.no_grad()
def cost_table(measurements: Sequence[Measurement]) -> tuple[Table, list[dict[str, Any]]]:
    device, records = default_device(), []
    for found in measurements:
        assert found.baseline
        for folder in (found.baseline, Path(found.recipe.output_dir)):
            model = load(folder, device=device)
            image = torch.rand(1, *model.preprocess.shape, device=device)
            defences: dict[str, Defence] = {"disco": model}
            if folder == found.baseline:
                noisy = {"rnd": InputNoise(model, ANY_NOISE), "rf": FeatureNoise(model, ANY_NOISE)}
                defences = {"single": model, **noisy}
            events = map(json.loads, (folder / store.METRICS).read_text().splitlines())
            stored = {
                "training_seconds": max(event.get("seconds", 0) for event in events),
                "trained_weights": sum(weight.numel() for group in model.particles.weight_groups() for weight in group),
                "megabytes": (folder / store.WEIGHTS).stat().st_size / 1e6,
            }
            records += [
                {"set": folder.name, "defence": name, **stored, "answer_milliseconds": _milliseconds(defence, image)}
                for name, defence in defences.items()
            ]
    rows = [list(map(format, record.values(), ("", "", ",.0f", ",", ".2f", ".2f"), strict=True)) for record in records]
    header = ["Set", "Defence", "Training (s)", "Trained weights", "On disk (MB)", "One answer (ms)"]
    return Table(f"Costs, with answers in fp32 on {device}", header, rows), records


def _milliseconds(defence: Defence, image: torch.Tensor) -> float:
    times = timeit.repeat(lambda: defence.answers(image, 1).cpu(), number=1, repeat=ANSWERS)
    return 1e3 * statistics.median(times)
