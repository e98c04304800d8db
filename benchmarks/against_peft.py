"""Time training and 2-of-5 answers against PEFT: same weights, same adapters, bf16, interleaved.

python benchmarks/against_peft.py [BACKBONE]
"""

import copy
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn import functional as F

from clip_disco.config.recipe import AdapterModel, LoraSettings, SvgdSettings, TrainSettings
from clip_disco.hardware import default_device, keep_freed_memory
from clip_disco.particles.adapters import AdapterParticles
from clip_disco.particles.backbone import load_backbone
from clip_disco.particles.head import Head
from clip_disco.routing import SubsetRouter
from clip_disco.terminal import print_table
from clip_disco.training.objectives import Objective, particle_losses
from clip_disco.training.svgd import apply_svgd

PARTICLES, CLASSES, TRAIN_BATCH, REPEATS = 5, 1000, 16, 5
DEVICE = default_device()


class Peer:
    """The same particles as PEFT adapters, with the whole model cast to bf16."""

    def __init__(self, particles: AdapterParticles) -> None:
        loras = {
            f"transformer.resblocks.{block}.mlp.{name}": lora
            for block, layers in particles.adapters.items()
            for name, lora in layers.items()
        }
        config = LoraConfig(r=4, lora_alpha=16, target_modules=list(loras))
        self.particles = particles
        self.model: Any = get_peft_model(copy.deepcopy(particles.tower.visual), config, "p0")
        for index in range(PARTICLES):
            if index:
                self.model.add_adapter(f"p{index}", config)
            for path, lora in loras.items():
                self.model.get_submodule(path).lora_A[f"p{index}"].weight.data = lora.lora_A[index].detach().clone()
                self.model.get_submodule(path).lora_B[f"p{index}"].weight.data = lora.lora_B[index].detach().clone()
        self.model.to(DEVICE, torch.bfloat16).eval()

    def logits(self, images: Tensor, **options: Any) -> Tensor:
        normalised = (images - self.particles.mean) / self.particles.std
        return self.particles.head(self.model(normalised.bfloat16(), **options))

    def particle(self, index: int, images: Tensor) -> Tensor:
        self.model.set_adapter(f"p{index}")
        return self.logits(images)

    def train_step(self, images: Tensor, labels: Tensor) -> None:
        logits = torch.stack([self.particle(index, images) for index in range(PARTICLES)])
        for name, weight in self.model.named_parameters():
            weight.requires_grad_("lora_" in name)  # set_adapter froze all but the last
        (F.cross_entropy(logits.mean(0), labels) + particle_losses(logits, labels).mean()).backward()

    def mixed_batch(self, images: Tensor, members: Tensor) -> Tensor:
        names = [f"p{index}" for index in members.flatten().tolist()]
        return self.logits(images.repeat(len(members), 1, 1, 1), adapter_names=names).unflatten(0, members.shape)

    def loop(self, images: Tensor, members: Tensor) -> None:
        for index in members.unique().tolist():
            self.particle(index, images[(members == index).any(0)])


def race(*runners: Callable[[], object]) -> list[float]:
    """Median seconds of each, after one warm-up round."""
    times: list[list[float]] = [[] for _ in runners]
    for _ in range(1 + REPEATS):
        for runner, seconds in zip(runners, times, strict=True):
            start = time.perf_counter()
            runner()
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds[1:]) for seconds in times]


def build(backbone: str, last_blocks: int | None) -> AdapterParticles:
    model = AdapterModel(backbone=backbone, particles=PARTICLES, lora=LoraSettings(last_blocks=last_blocks))
    loaded = load_backbone(model)
    head = Head(F.normalize(torch.randn(CLASSES, loaded.tower.visual.output_dim), dim=-1), scale=100.0)
    particles = AdapterParticles(loaded, model, list(map(str, range(CLASSES))), head).to(DEVICE)
    for name, weight in particles.adapters.named_parameters():
        if name.endswith("lora_B"):
            torch.nn.init.normal_(weight, std=0.01)
    return particles


def time_training(particles: AdapterParticles, peer: Peer) -> list[float]:
    images = torch.rand(TRAIN_BATCH, *particles.preprocess.shape, device=DEVICE)
    labels = torch.randint(CLASSES, (TRAIN_BATCH,), device=DEVICE)
    objective = Objective(particles, TrainSettings(), "bf16").train()

    def own_step() -> None:
        objective(images, labels, 0).backward()
        apply_svgd(particles, SvgdSettings())

    return race(own_step, lambda: peer.train_step(images, labels))


@torch.no_grad()
def time_answers(particles: AdapterParticles, peer: Peer, batch: int) -> list[float]:
    images = torch.rand(batch, *particles.preprocess.shape, device=DEVICE)
    members = SubsetRouter(PARTICLES, 2, seed=0).draw(batch)
    own = particles.eval()(images, members, "bf16")
    if (own - peer.mixed_batch(images, members)).std() > (own[0] - own[1]).std() / 3:
        raise RuntimeError("PEFT's logits disagree with ours by more than rounding")
    seconds, *peers = race(
        lambda: particles(images, members, "bf16"),
        lambda: peer.mixed_batch(images, members),
        lambda: peer.loop(images, members),
    )
    return [seconds, min(peers)]


def main(backbone: str = "ViT-B-32-quickgelu") -> None:
    keep_freed_memory()
    torch.manual_seed(0)
    rows = []
    for blocks, last_blocks in (("last 4", 4), ("all", None)):
        particles = build(backbone, last_blocks)
        peer = Peer(particles)
        timings = [("Forward and backward", TRAIN_BATCH, time_training(particles, peer))]
        timings += [("2-of-5 answers", batch, time_answers(particles, peer, batch)) for batch in (1, 32)]
        for work, batch, (own, theirs) in timings:
            rows.append(
                [work, blocks, batch, f"{1e3 * own / batch:.1f}", f"{1e3 * theirs / batch:.1f}", f"{theirs / own:.2f}"]
            )
    print_table(f"{backbone} on {DEVICE}, ms for one image", ["Work", "Blocks", "Batch", "Ours", "PEFT", "Ratio"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
