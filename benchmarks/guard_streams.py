"""Send honest images through a set's guard and through Blacklight, and count the refusals.

python benchmarks/guard_streams.py SET_DIR SOURCE [--images N] [--camera]

SOURCE needs a training split and another. The held-out images come last, and are also counted apart.
"""

import argparse

import torch
from torch import Tensor
from torch.nn import functional as F

import clip_disco
from clip_disco.config.recipe import SourceSettings
from clip_disco.config.use import GuardSettings
from clip_disco.data.batches import Batches
from clip_disco.data.sources import open_source
from clip_disco.data.splits import shuffled
from clip_disco.guard.blacklight import Blacklight
from clip_disco.guard.fitting import BATCH
from clip_disco.guard.journal import Journal
from clip_disco.guard.likeness import Likeness
from clip_disco.guard.memory import Memory
from clip_disco.intervals import accuracy_estimate

SUBJECT_SHARE, SENSOR_NOISE = 0.5, 0.01  # of a camera's frame: along each side, and in pixel units


def as_frames(images: Tensor, scene: Tensor) -> Tensor:
    """Each image, shrunk, somewhere in one scene."""
    frames, subjects = (
        scene.repeat(len(images), 1, 1, 1),
        F.interpolate(images, scale_factor=SUBJECT_SHARE, mode="area"),
    )
    height, width = subjects.shape[2:]
    for frame, subject in zip(frames, subjects, strict=True):
        top, left = (int(torch.randint(room, ())) for room in (scene.shape[1] - height, scene.shape[2] - width))
        frame[:, top : top + height, left : left + width] = subject
    return (frames + SENSOR_NOISE * torch.randn_like(frames)).clamp(0, 1)


def report(name: str, verdicts: list[bool]) -> None:
    share = accuracy_estimate(torch.tensor(verdicts).double())
    print(f"{name}: {sum(verdicts)} of {len(verdicts)} refused, {share.mean:.3%} ({share.low:.3%} to {share.high:.3%})")


def refusals(likeness: Likeness, values: Tensor) -> list[bool]:
    return Memory(likeness, GuardSettings(), Journal()).refuses(likeness.describe(values), [0] * len(values))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set_dir")
    parser.add_argument("source")
    parser.add_argument("--images", type=int, default=20_000)
    parser.add_argument("--camera", action="store_true", help="as frames of a fixed camera, also after fitting on half")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = clip_disco.load(options.set_dir, seed=1)
    likeness, blacklight = clip_disco.Guard(model).likeness, Blacklight()
    parts, hashed, scene = [], list[bool](), None
    splits = open_source(SourceSettings(source=options.source)).splits
    held_out = shuffled(max((images for name, images in splits.items() if name != "train"), key=len)).first(
        options.images
    )
    # The guard was fitted on the first of the training images, so the last are sent.
    earlier = shuffled(splits["train"]).take(slice(None, None, -1)).first(options.images - len(held_out))
    for images in filter(len, (earlier, held_out)):
        for pixels, _ in Batches(images, model.preprocess, torch.device("cpu")):
            scene = pixels[0] if scene is None else scene
            pixels = as_frames(pixels, scene) if options.camera else pixels
            parts += [likeness.features.read(model, batch) for batch in pixels.split(BATCH)]
            hashed += [blacklight.refuses(blacklight.fingerprint(image)) for image in pixels]
    values = torch.cat(parts)
    report("Blacklight", hashed)
    report("The guard", verdicts := refusals(likeness, values))
    if options.camera:
        own, later = values.chunk(2)
        report("The guard, fitted on earlier frames", refusals(Likeness.fit(likeness.features, own), later))
    else:
        report("The guard, on the held-out images alone", verdicts[-len(held_out) :])


if __name__ == "__main__":
    main()
