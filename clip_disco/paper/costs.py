"""What a set costs beside a single model: training time, weights, disk, and the time of one answer."""

import json
import statistics
import timeit
from collections.abc import Sequence
from pathlib import Path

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
def cost_table(measurements: Sequence[Measurement]) -> Table:
    device, rows = default_device(), []
    for found in measurements:
        assert found.baseline
        for folder in (found.baseline, Path(found.recipe.output_dir)):
            model = load(folder, device=device)
            image = torch.rand(1, *model.preprocess.shape, device=device)
            defences: dict[str, Defence] = {"disco": model}
            if folder == found.baseline:
                noisy = {"rnd": InputNoise(model, ANY_NOISE), "rf": FeatureNoise(model, ANY_NOISE)}
                defences = {"single": model, **noisy}
            seconds = json.loads((folder / store.METRICS).read_text().splitlines()[-1])["seconds"]
            weights = sum(weight.numel() for group in model.particles.weight_groups() for weight in group)
            stored = [f"{seconds:,.0f}", f"{weights:,}", f"{(folder / store.WEIGHTS).stat().st_size / 1e6:.2f}"]
            rows += [[folder.name, name, *stored, _milliseconds(defence, image)] for name, defence in defences.items()]
    header = ["Set", "Defence", "Training (s)", "Trained weights", "On disk (MB)", "One answer (ms)"]
    return Table(f"Costs, with answers in fp32 on {device}", header, rows)


def _milliseconds(defence: Defence, image: torch.Tensor) -> str:
    times = timeit.repeat(lambda: defence.answers(image, 1).cpu(), number=1, repeat=ANSWERS)
    return f"{1e3 * statistics.median(times):.2f}"
