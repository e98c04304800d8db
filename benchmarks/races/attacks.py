"""Attacks on saved MNIST sets, against those of other libraries."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import clip_disco
from clip_disco import cli, store
from clip_disco.attacks.norms import Ball
from clip_disco.config.study import HeldOutData
from clip_disco.data.images import to_unit_range
from clip_disco.defences.disco import Disco
from clip_disco.evaluation.held_out import held_out_images
from clip_disco.hardware import full_fp32
from races.cnns import use_torchs_pools
from races.timing import DEVICE, Line, Options, compared, now

IMAGES, TRIAL_IMAGES = 64, 16
SQUARE_QUERIES, HOPSKIPJUMP_STEPS = 1000, 10
BALLS: dict[str, Ball] = {"square-linf": Ball("linf", 0.1), "hopskipjump": Ball("l2", 2.0)}
BUDGETS = {"square-linf": range(800, 3000, 100), "hopskipjump": range(250, 5000, 250)}
PEERS_ROUNDING = 1e-5

Attacker = Callable[[Tensor, Tensor], Tensor]  # images and labels -> attacked images


def saved_set(options: Options, count: int, steps: int, images: int) -> tuple[Disco, Tensor, Tensor]:
    """With test images that it classifies correctly."""
    folder = options.sets / f"mnist_{count}"
    keys = [f"data.source={options.mnist}", f"model.particles={count}", f"train.max_steps={steps}"]
    keys += ["train.hardening.passes=0", "router.views=null"]
    keys += ["data.validation_images=0", "data.test_images=0", f"output_dir={folder}"]
    with torch.enable_grad():
        if cli.main(["finetune", "mnist", *keys]):
            raise RuntimeError("The MNIST set did not train")
    model = clip_disco.load(folder, device=DEVICE)
    test = held_out_images(store.read_manifest(folder), HeldOutData()).first(2 * images)
    pixels = to_unit_range(test.read(np.arange(len(test)), model.preprocess)).to(DEVICE)
    labels = torch.tensor(test.labels, device=DEVICE).long()
    right = (model.particle_logits(pixels).mean(0).argmax(1) == labels).nonzero().flatten()[:images]
    return model, pixels[right], labels[right]


class Plain(nn.Module):
    """The trained network as its layers stand, in torch's default layout."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        particles: Any = clip_disco.load(options.sets / "mnist_1", device=DEVICE).particles
        self.network = particles.networks[0].to(memory_format=torch.contiguous_format)
        use_torchs_pools(self.network)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(2 * images.float() - 1)


def _peers(plain: nn.Module, attack: str) -> dict[str, Attacker]:
    import foolbox
    import torchattacks
    from art.attacks.evasion import HopSkipJump, SquareAttack
    from art.estimators.classification import PyTorchClassifier

    device, radius = "gpu" if DEVICE.type == "cuda" else "cpu", BALLS[attack].radius
    classifier = PyTorchClassifier(
        plain, nn.CrossEntropyLoss(), (1, 28, 28), 10, clip_values=(0, 1), device_type=device
    )

    def through_art(generator: Any) -> Attacker:
        return lambda images, labels: images.new_tensor(generator.generate(images.cpu().numpy(), labels.cpu().numpy()))

    def through_foolbox(images: Tensor, labels: Tensor) -> Tensor:
        """One image at a time: it scales its steps by a norm over the whole batch, and so is far weaker in one."""
        # Its own search for a start fails where all noise has the image's class.
        starts = torch.cat([torch.rand_like(images), images])
        starts = starts[(labels[:, None] != plain(starts).argmax(1)).byte().argmax(1)]
        run = partial(
            foolbox.attacks.HopSkipJumpAttack(steps=HOPSKIPJUMP_STEPS).run, foolbox.PyTorchModel(plain, (0, 1), DEVICE)
        )
        singly = zip(images.split(1), labels.split(1), starts.split(1), strict=True)
        return torch.cat([run(image, label, starting_points=start) for image, label, start in singly])

    if attack == "hopskipjump":
        art = HopSkipJump(classifier, batch_size=1000, max_iter=HOPSKIPJUMP_STEPS, verbose=False)
        return {"Foolbox": through_foolbox, "ART": through_art(art)}
    art = SquareAttack(classifier, np.inf, max_iter=SQUARE_QUERIES, eps=radius, p_init=0.8, verbose=False)
    return {
        "torchattacks": torchattacks.Square(plain, "Linf", radius, SQUARE_QUERIES, p_init=0.8),
        "ART": through_art(art),
    }


@torch.no_grad()
def against_libraries(options: Options) -> Iterator[Line]:
    """Ours takes the least budget with which it breaks as many images as the fastest peer."""
    model, images, labels = saved_set(options, 1, 500, IMAGES)
    plain = Plain(options).eval()
    with full_fp32(DEVICE):
        torch.testing.assert_close(model(images), plain(images), atol=1e-3, rtol=1e-3)
        for attack in BALLS:
            yield _to_equal_success(attack, model, plain, images, labels, options.rounds)


def _to_equal_success(attack: str, model: Disco, plain: nn.Module, images: Tensor, labels: Tensor, rounds: int) -> Line:
    ball = Ball(BALLS[attack].norm, BALLS[attack].radius + PEERS_ROUNDING)

    def run(attacker: Attacker, count: int = IMAGES) -> tuple[float, int]:
        start = now()
        attacked = attacker(images[:count], labels[:count])
        seconds = now() - start
        broken = ball.holds(images[:count], attacked) & (plain(attacked).argmax(1) != labels[:count])
        return seconds / count, int(broken.sum())

    def ours(victim: Any, queries: int) -> Attacker:
        settings: Any = {"attack": attack, "epsilon": BALLS[attack].radius, "queries": queries}
        return lambda *batch: clip_disco.evaluate(victim, *batch, **settings).adversarial

    peers = _peers(plain, attack)
    first = {name: run(peer, TRIAL_IMAGES) for name, peer in peers.items()}
    fastest, slower = sorted(first, key=first.__getitem__)
    wanted = run(peers[fastest])[1]
    budgets = (queries for queries in BUDGETS[attack] if run(ours(model, queries))[1] >= wanted)
    if (queries := next(budgets, None)) is None:
        raise RuntimeError(f"{attack} never broke as many images as {fastest}")
    sides = (ours(model, queries), ours(plain, queries), peers[fastest])
    times = zip(*([run(side)[0] for side in sides] for _ in range(rounds)), strict=True)
    own, on_plain, theirs = map(statistics.median, times)
    remark = (
        f"{wanted} broken, in our {queries} queries; attack {theirs / on_plain:.2f} x model {on_plain / own:.2f}; "
        f"{slower} {1e3 * first[slower][0]:.3g} ms"
    )
    return compared(attack, own, fastest, theirs, remark=remark)
