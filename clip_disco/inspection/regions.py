"""Decision regions on the plane through one image and two images of other classes (the paper's Figure 1)."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from clip_disco.data.images import to_unit_range
from clip_disco.data.labelled import LabelledImages
from clip_disco.defences.disco import Disco

EXTENT = (-0.5, 1.0)  # along each axis, the image is at 0 and the other image at 1
SHOWN_PARTICLES = 5


@dataclass(frozen=True)
class Regions:
    labels: list[int]  # of the image, and of the images along x and y
    answers: dict[str, Tensor]  # for each model, [y, x] classes


@torch.no_grad()
def decision_regions(model: Disco, images: LabelledImages, position: int, steps: int) -> Regions | None:
    """None where there are too few images to span a plane."""
    positions = _corners(images.labels, position)
    if len(positions) < 3:
        return None
    centre, along_x, along_y = to_unit_range(images.read(positions, model.preprocess))
    axis = torch.linspace(*EXTENT, steps)
    row = centre + axis[:, None, None, None] * (along_x - centre)
    names = [f"Particle {index}" for index in range(min(SHOWN_PARTICLES, model.particles.count))]
    lines = []
    for y in axis:
        line = model.checked((row + y * (along_y - centre)).clamp(0, 1))
        logits = model.particle_logits(line)
        routed = model.answers(line, 1, logits)[0]
        lines.append(torch.stack([*logits[: len(names)], logits.mean(0), routed]).argmax(-1).cpu())
    names += ["All particles", f"Disco, {model.routing}"]
    return Regions(images.labels[positions].tolist(), dict(zip(names, torch.stack(lines, dim=1), strict=True)))


def _corners(labels: np.ndarray, position: int) -> np.ndarray:
    """The image, then the first image of two other classes; with two classes, two images of the other."""
    others = np.flatnonzero(labels != labels[position])
    firsts = others[np.sort(np.unique(labels[others], return_index=True)[1])]
    return np.concatenate([[position], (firsts if len(firsts) > 1 else others)[:2]])
