"""Adapters on a CLIP tower: training and answers, against PEFT."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from clip_disco.config.reading import validate
from clip_disco.config.recipe import AdapterModel, Recipe
from clip_disco.defences.disco import Disco
from clip_disco.defences.routing import GatedRouter, SubsetRouter
from clip_disco.models.adapters import AdapterParticles
from clip_disco.models.backbone import load_backbone
from clip_disco.models.head import Head
from clip_disco.models.identity import Backbone
from races.peft_peer import BareTower, Peft
from races.steps import own_step, random_batch
from races.timing import DEVICE, Line, Options, compared, peak_rate, race

CLASSES, AVERAGED, SPREAD = 1000, 10, 4.0
TRAIN_BATCH = 32 if DEVICE.type == "cuda" else 16
LAYOUTS = {"last 4": 4, "all": None}


@cache
def backbone_of(options: Options) -> Backbone:
    pretrained = None if options.pretrained == "random" else options.pretrained
    return load_backbone(AdapterModel(backbone=options.backbone, pretrained=pretrained))


def build(
    options: Options, last_blocks: int | None, count: int = 5, is_hardened: bool = False
) -> tuple[AdapterParticles, Recipe]:
    model = {"particles": count, "lora": {"last_blocks": last_blocks}}
    recipe: Any = validate(Recipe, {"output_dir": "unused", "data": {"source": "unused"}, "model": model})
    backbone = backbone_of(options)
    head = Head(F.normalize(torch.randn(CLASSES, backbone.tower.visual.output_dim), dim=-1), scale=100.0)
    particles = AdapterParticles(backbone, recipe.model, list(map(str, range(CLASSES))), head, is_hardened).to(DEVICE)
    for name, weight in particles.named_parameters():
        if name.endswith("lora_B"):
            torch.nn.init.normal_(weight, std=0.01)
    return particles, recipe.settled() if is_hardened else recipe


def against_peft(options: Options) -> Iterator[Line]:
    for layout, last_blocks in LAYOUTS.items():
        particles, recipe = build(options, last_blocks)
        peer, compiled = Peft(particles), Peft(particles, compiled=True) if options.compiled else None
        batch = random_batch(particles, TRAIN_BATCH)
        runners: Any = {"ours": own_step(particles, recipe, batch), "PEFT": partial(peer.train_step, *batch)}
        if abs(runners["ours"]() / runners["PEFT"]() - 1) > 0.01:
            raise RuntimeError("PEFT's loss disagrees with ours by more than rounding")
        seconds = race(
            runners | ({"compiled": partial(compiled.train_step, *batch)} if compiled else {}), options.rounds
        )
        remark = _remark(seconds, TRAIN_BATCH, _operations(particles, particles.count, backward=True))
        yield compared(f"Training step, {layout}", seconds["ours"], "PEFT", seconds["PEFT"], TRAIN_BATCH, remark)
        with torch.no_grad():
            for size in (1, 32):
                yield from _answers(particles.eval(), peer, compiled, layout, size, options.rounds)
            if last_blocks:
                yield _averaging(particles, options.rounds)


def _answers(
    particles: AdapterParticles, peer: Peft, compiled: Peft | None, layout: str, size: int, rounds: int
) -> Iterator[Line]:
    (images, _), router = random_batch(particles, size), SubsetRouter(particles.count, 2, seed=0)
    members = router.draw(size)
    own = particles(images, members, "bf16")
    for way in (peer.mixed_batch, peer.loop):
        if (own.mean(0) - way(images, members)).std() > (own[0] - own[1]).std() / 4:
            raise RuntimeError("PEFT's logits disagree with ours by more than rounding")
    runners: dict[str, Callable[[], object]] = {
        "ours": partial(Disco(particles, router, "bf16"), images),
        "gated": partial(Disco(particles, GatedRouter(particles.count, 2, SPREAD), "bf16"), images),
        "mixed batch": partial(peer.mixed_batch, images, members),
        "loop": partial(peer.loop, images, members),
        "bare": partial(BareTower(particles).logits, images),
    }
    seconds = race(runners | ({"compiled": partial(compiled.loop, images, members)} if compiled else {}), rounds)
    way_name = min(("mixed batch", "loop"), key=seconds.__getitem__)
    against, work = (f"PEFT's {way_name}", seconds[way_name]), f"{layout}, batch {size}"
    yield compared(
        f"2 of 5, {work}", seconds["ours"], *against, size, _remark(seconds, size, _operations(particles, 2))
    )
    yield compared(f"Gated, {work}", seconds["gated"], *against, size, _remark({}, size, _operations(particles, 1)))
    yield compared(f"Gated, {work}", seconds["gated"], "bare OpenCLIP", seconds["bare"], size)


def _averaging(particles: AdapterParticles, rounds: int) -> Line:
    (images, _), router = random_batch(particles, 8), SubsetRouter(particles.count, 2)
    ask = partial(router.answers, particles, images, precision="bf16")
    seconds = race({"ours": lambda: ask(AVERAGED), "apart": lambda: [ask(1) for _ in range(AVERAGED)]}, rounds)
    return compared(f"eot of {AVERAGED}, last 4", seconds["ours"], "separate queries", seconds["apart"], len(images))


def scaling(options: Options) -> Iterator[Line]:
    """Here the ratio is of the larger set's time to the smaller one's."""
    sets = {count: build(options, 4, count) for count in (5, 10, 20)}
    batch, (images, _) = random_batch(sets[5][0], TRAIN_BATCH), random_batch(sets[5][0], 16)
    training = race({str(count): own_step(*found, batch) for count, found in sets.items()}, options.rounds)
    with torch.no_grad():
        models = {count: Disco(found[0].eval(), SubsetRouter(count, 2), "bf16") for count, found in sets.items()}
        answering = race({str(count): partial(model, images) for count, model in models.items()}, options.rounds)
    for work, seconds, size in (("Training step", training, TRAIN_BATCH), ("2 of K", answering, len(images))):
        for count in ("10", "20"):
            yield compared(f"{work}, last 4, K = 5", seconds["5"], f"K = {count}", seconds[count], size)


def _remark(seconds: dict[str, float], images: int, operations: float) -> str:
    compiled = f"; compiled PEFT {1e3 * seconds['compiled'] / images:.3g} ms" if "compiled" in seconds else ""
    return f"floor {1e3 * operations / peak_rate():.3g} ms{compiled}"


def _operations(particles: AdapterParticles, routes: int, backward: bool = False) -> float:
    """In the frozen matrix products that one image cannot do without."""
    visual = particles.tower.visual
    tokens, width = visual.positional_embedding.shape
    patch: Tensor = visual.conv1.weight
    attention, mlp_layer = 8 * tokens * width**2 + 4 * tokens**2 * width, 8 * tokens * width**2
    block, last_block = attention + 2 * mlp_layer, (4 * tokens + 20) * width**2
    adapted = len(particles.adapters)
    shared = 2 * (tokens - 1) * patch.numel() + (len(particles.tower.blocks) - adapted) * block + attention + mlp_layer
    each = mlp_layer + (adapted - 2) * block + last_block
    return shared + routes * each * (2 if backward else 1)
