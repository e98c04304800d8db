"""Check the attacks against other libraries' and against random search, on one undefended network.

    pip install -e ".[peers]" && pip install --no-deps torchattacks    # it pins an old `requests`
    python benchmarks/attack_strength.py SET_DIR --surrogate OTHER_SET_DIR

One spy counts every side's queries. It is also the judge: an attack succeeds on an image if, within the budget,
it showed the network a point inside the radius that was answered wrongly.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import clip_disco
from clip_disco import store
from clip_disco.attacks.base import ATTACKS
from clip_disco.attacks.norms import Norm, length, unit
from clip_disco.attacks.rng import Rng
from clip_disco.config.study import HeldOutData
from clip_disco.data.images import to_unit_range
from clip_disco.evaluation.held_out import held_out_images
from clip_disco.hardware import keep_freed_memory
from clip_disco.intervals import accuracy_estimate
from clip_disco.terminal import print_table

RADII: dict[Norm, float] = {"linf": 0.1, "l2": 1.5, "l0": 12}  # for MNIST
GROUPS = ("linf", "l2", "l0", "labels", "pbo")
BUDGET, LABEL_BUDGET, PBO_IMAGES = 1000, 2400, 20
UNREACHABLE = 1e-9  # a radius that keeps a label attack going for its whole budget
LINF_SLACK = 1e-5  # the peers' float rounding


class OutOfQueries(Exception):
    pass


class Spy(nn.Module):
    """Watches the attack on one image, and ends it at the budget."""

    def __init__(self, network: nn.Module, clean: Tensor, label: Tensor, norm: Norm, budget: int) -> None:
        super().__init__()
        self.network, self.clean, self.label, self.norm, self.budget = network, clean, label, norm, budget
        self.wrong_at: list[float] = []  # for each query, its distance if it was answered wrongly

    def forward(self, images: Tensor) -> Tensor:
        if len(self.wrong_at) >= self.budget:
            raise OutOfQueries
        images = images.float().nan_to_num().clamp(0, 1)  # ART's l2 Square can divide by zero
        logits = self.network(images)
        distances = length(self.norm, images - self.clean).masked_fill(logits.argmax(1) == self.label, torch.inf)
        self.wrong_at += distances[: self.budget - len(self.wrong_at)].tolist()
        return logits


@dataclass(frozen=True)
class Entry:
    name: str
    attack: str  # which gives the norm, and whether labels or scores are seen
    run: Callable[[Spy, float], object]


def ours(attack: str, **options: object) -> Entry:
    def run(spy: Spy, radius: float) -> None:
        def counted_once(images: Tensor) -> Tensor:
            # `evaluate` also scores the clean image, which is no part of the attack.
            return spy.network(images) if torch.equal(images, spy.clean) and not spy.wrong_at else spy(images)

        radius = UNREACHABLE if attack in ("hopskipjump", "rays") else 1 if attack == "spaevo" else radius
        settings = {"queries": spy.budget, "draws": 1, "is_random": False, "seed": int(torch.randint(2**31, ()))}
        clip_disco.evaluate(counted_once, spy.clean, spy.label, attack=attack, epsilon=radius, **settings | options)  # type: ignore[arg-type]

    return Entry(f"clip_disco {attack}", attack, run)


def random_search(attack: str) -> Entry:
    """Independent points on the ball's surface. Against a label attack, the radius is drawn too."""
    kind = ATTACKS[attack]

    def run(spy: Spy, radius: float) -> None:
        rng, shape = Rng(int(torch.randint(2**31, ())), spy.clean.device), (spy.budget, *spy.clean.shape[1:])
        scale = rng.uniform(spy.budget, 1, 1, 1) if kind.sees == "labels" else None
        if kind.norm == "l0":
            ranks = rng.uniform(spy.budget, 1, *shape[2:]).flatten(1).argsort(1).view(spy.budget, 1, *shape[2:])
            chosen = ranks < (radius if scale is None else scale * ranks[0].numel())
            spy(torch.where(chosen, rng.below(2, *shape).float(), spy.clean))
        else:
            directions = rng.signs(*shape) if kind.norm == "linf" else unit("l2", rng.normal(*shape))
            spy(spy.clean + (radius if scale is None else scale) * directions)

    return Entry(f"random search ({kind.norm})", attack, run)


def torchattacks_square(norm: str, start_area: float) -> Entry:
    def run(spy: Spy, radius: float) -> None:
        import torchattacks

        seed = int(torch.randint(2**31, ()))
        torchattacks.Square(spy, norm, radius, spy.budget, p_init=start_area, seed=seed)(spy.clean, spy.label)

    return Entry(f"torchattacks Square (p {start_area})", "square-linf" if norm == "Linf" else "square-l2", run)


def art_classifier(spy: Spy) -> object:
    from art.estimators.classification import PyTorchClassifier

    classes = len(spy.network.classes)  # type: ignore[arg-type]
    return PyTorchClassifier(
        spy, nn.CrossEntropyLoss(), spy.clean.shape[1:], classes, clip_values=(0, 1), device_type="cpu"
    )


def art_square(norm: float, start_area: float) -> Entry:
    def run(spy: Spy, radius: float) -> None:
        from art.attacks.evasion import SquareAttack

        attack = SquareAttack(
            art_classifier(spy), norm, max_iter=spy.budget // 2, eps=radius, p_init=start_area, verbose=False
        )
        attack.generate(spy.clean.numpy(), spy.label.numpy())

    return Entry(f"ART Square (p {start_area})", "square-l2" if norm == 2 else "square-linf", run)


def art_hopskipjump(spy: Spy, radius: float) -> None:
    from art.attacks.evasion import HopSkipJump

    HopSkipJump(art_classifier(spy), batch_size=1000, verbose=False).generate(spy.clean.numpy(), spy.label.numpy())


def foolbox_hopskipjump(spy: Spy, radius: float) -> None:
    import foolbox

    with suppress(ValueError):  # it found no start
        foolbox.attacks.HopSkipJumpAttack().run(foolbox.PyTorchModel(spy.eval(), (0, 1), "cpu"), spy.clean, spy.label)


def measure(entry: Entry, network: nn.Module, images: Tensor, labels: Tensor, budget: int) -> list[str]:
    norm, start = ATTACKS[entry.attack].norm, time.perf_counter()
    torch.manual_seed(0)
    np.random.seed(0)
    seen = torch.full((len(images), budget), torch.inf)
    for row, (image, label) in enumerate(zip(images.split(1), labels.split(1), strict=True)):
        spy = Spy(network, image, label, norm, budget)
        with suppress(OutOfQueries):
            entry.run(spy, RADII[norm])
        seen[row, : len(spy.wrong_at)] = torch.tensor(spy.wrong_at)
    seconds = f"{time.perf_counter() - start:.0f}"
    if ATTACKS[entry.attack].sees == "labels":
        low, median, high = np.quantile(seen.amin(1), [0.25, 0.5, 0.75], method="higher")
        return [entry.name, f"median {norm} {median:.3g} (quartiles {low:.3g} to {high:.3g})", "", seconds]
    inside = seen <= RADII[norm] * (1 + LINF_SLACK) + LINF_SLACK
    spent = inside.byte().argmax(1)[inside.any(1)] + 1.0
    success = f"{accuracy_estimate(inside.any(1))} at {norm} {RADII[norm]}"
    return [entry.name, success, f"{spent.mean():.1f} / {spent.median():.0f}", seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set_dir", type=Path, help="a set of one particle")
    parser.add_argument("--surrogate", type=Path, required=True, help="another, for P-BO")
    parser.add_argument("--images", type=int, default=50)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--pbo-queries", type=int, default=200, help="each takes about a second on a CPU")
    options = parser.parse_args()
    keep_freed_memory()
    torch.set_grad_enabled(False)
    network = clip_disco.load(options.set_dir)
    test = held_out_images(store.read_manifest(options.set_dir), HeldOutData()).first(2 * options.images)
    images, labels = (
        to_unit_range(test.read(np.arange(len(test)), network.preprocess)),
        torch.tensor(test.labels).long(),
    )
    right = (network(images).argmax(1) == labels).nonzero().flatten()[: options.images]
    images, labels = images[right], labels[right]

    groups = {
        "linf": [
            *(ours("square-linf"), torchattacks_square("Linf", 0.8), art_square(np.inf, 0.8)),
            *(ours("nes-linf"), ours("signhunter-linf"), random_search("square-linf")),
        ],
        "l2": [
            *(ours("square-l2"), torchattacks_square("L2", 0.8), art_square(2, 0.8)),
            *(ours("nes-l2"), ours("signhunter-l2"), random_search("square-l2")),
        ],
        "l0": [ours("sparse-rs"), random_search("sparse-rs")],
        "labels": [
            ours("hopskipjump"),
            Entry("ART HopSkipJump", "hopskipjump", art_hopskipjump),
            Entry("Foolbox HopSkipJump", "hopskipjump", foolbox_hopskipjump),
            *(ours("rays"), random_search("rays"), ours("spaevo"), random_search("spaevo")),
        ],
        "pbo": [ours("pbo", surrogate=clip_disco.load(options.surrogate)), ours("square-linf")],
    }
    header = ["Attack", "Success (95% interval), or distance", "Mean / median queries of a success", "Seconds"]
    for name in options.groups:
        budget = {"labels": LABEL_BUDGET, "pbo": options.pbo_queries}.get(name, BUDGET)
        count = min(len(images), PBO_IMAGES) if name == "pbo" else len(images)
        rows = [measure(entry, network, images[:count], labels[:count], budget) for entry in groups[name]]
        print_table(f"{count} images, {budget} queries", header, rows)


if __name__ == "__main__":
    main()
