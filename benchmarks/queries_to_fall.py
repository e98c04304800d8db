"""How many queries evolution and each Square need against a random set, on an earlier attack's images.

    pip install -e ".[peers]" && pip install --no-deps torchattacks    # it pins an old `requests`
    python benchmarks/queries_to_fall.py SET_DIR RESULTS_DIR --cutoff 300

Each runs with its schedule for 1,000 queries, and is cut off early to save time. An image has fallen when most fresh
answers to the attack's best query so far are wrong, as in a report. No attack is told of a lucky wrong answer,
because the peers would stop there.
"""

import argparse
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import clip_disco
from clip_disco.answers import margin
from clip_disco.attacks.goal import Goal
from clip_disco.defences.base import Defence
from clip_disco.evaluation.harness import FIRST_LOOK, LOOKS_APART, has_fallen
from clip_disco.evaluation.results import RESULTS, read_results
from clip_disco.files import read_tensors
from clip_disco.hardware import keep_freed_memory
from clip_disco.terminal import print_table

BUDGET, START_AREA, BATCH = 1000, 0.8, 16
LIFT = 100.0  # added to the label's logit, or taken from it once an image is done with


class AllDone(Exception):
    pass


class Spy(nn.Module):
    """Counts each image's queries, and follows the one with the lowest margin."""

    def __init__(self, model: Defence, clean: Tensor, labels: Tensor, cutoff: int) -> None:
        super().__init__()
        self.model, self.clean, self.labels, self.cutoff = model, clean, labels, cutoff
        self.best, self.lowest = clean.clone(), torch.full((len(clean),), torch.inf)
        self.spent, self.falls = torch.zeros(len(clean)), self.lowest.clone()
        self.next_look = torch.full_like(self.spent, FIRST_LOOK)

    def forward(self, images: Tensor) -> Tensor:
        images = images.float().clamp(0, 1)
        queries, clean = (batch[..., ::7, ::7].flatten(1) for batch in (images, self.clean))
        nearest = torch.cdist(queries, clean, p=torch.inf).min(1)  # each query is within the radius of its own image
        is_open = self.falls.isinf() & (self.spent < self.cutoff)
        if not is_open.any():
            raise AllDone
        logits, is_asked = torch.zeros(len(images), len(self.model.classes)), is_open[nearest.indices]  # type: ignore[arg-type]
        logits[is_asked] = self.model(images[is_asked])
        counted = is_asked & (nearest.values > 0)  # the libraries' checks of the clean images are free
        self._follow(nearest.indices[counted], images[counted], logits[counted])
        lift = torch.where(is_asked, LIFT, -LIFT)[:, None]
        return logits.scatter_add(1, self.labels[nearest.indices, None], lift)

    def _follow(self, rows: Tensor, images: Tensor, logits: Tensor) -> None:
        for row, image, found in zip(rows.tolist(), images, margin(logits, self.labels[rows]), strict=True):
            self.spent[row] += 1
            if found < self.lowest[row]:
                self.best[row], self.lowest[row] = image, found
        rows = rows.unique()
        if len(due := rows[self.spent[rows] >= self.next_look[rows].clamp_max(self.cutoff)]):
            self.next_look[due] = self.spent[due] * LOOKS_APART
            fallen = due[has_fallen(self.model, self.best[due], Goal(self.labels[due]))]
            self.falls[fallen] = self.spent[fallen]


def ours(attack: str, spy: Spy, radius: float) -> None:
    options: Any = {"attack": attack, "epsilon": radius, "queries": BUDGET, "draws": 1, "is_random": True}
    clip_disco.evaluate(spy.forward, spy.clean, spy.labels, **options)


def torchattacks_square(spy: Spy, radius: float) -> None:
    import torchattacks

    torchattacks.Square(spy, "Linf", radius, BUDGET, p_init=START_AREA)(spy.clean, spy.labels)


def art_square(spy: Spy, radius: float) -> None:
    from art.attacks.evasion import SquareAttack
    from art.estimators.classification import PyTorchClassifier

    shape, classes = spy.clean.shape[1:], len(spy.model.classes)  # type: ignore[arg-type]
    model = PyTorchClassifier(spy, nn.CrossEntropyLoss(), shape, classes, clip_values=(0, 1), device_type="cpu")
    attack = SquareAttack(model, np.inf, max_iter=BUDGET // 2, eps=radius, p_init=START_AREA, verbose=False)
    attack.generate(spy.clean.numpy(), spy.labels.numpy())


ATTACKS: dict[str, Callable[[Spy, float], None]] = {
    **{name: partial(ours, name) for name in ("evolution-linf", "square-linf")},
    "torchattacks": torchattacks_square,
    "art": art_square,
}


def summary(name: str, falls: Tensor, cutoff: int) -> list[str]:
    tenth, median = (float(falls.quantile(share, interpolation="lower")) for share in (0.1, 0.5))
    shown = [f"{queries:.0f}" if queries < torch.inf else f"over {cutoff}" for queries in (tenth, median)]
    return [name, *shown, f"{int((falls <= cutoff).sum())} of {len(falls)}"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set_dir", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--cutoff", type=int, default=BUDGET)
    parser.add_argument("--attacks", nargs="+", choices=ATTACKS, default=ATTACKS)
    parser.add_argument("--images", type=int, help="only the first so many")
    options = parser.parse_args()
    keep_freed_memory()
    torch.manual_seed(0)
    np.random.seed(0)
    model, results = clip_disco.load(options.set_dir, seed=0), read_results(options.results / RESULTS)
    clean = read_tensors(options.results / str(results.clean_file))
    radius, rows = results.rows[0].epsilon, []
    for name in options.attacks:
        batches = zip(*(clean[key][: options.images].split(BATCH) for key in ("images", "labels")), strict=True)
        spies = [Spy(model, images, labels, options.cutoff) for images, labels in batches]
        for spy in spies:
            with suppress(AllDone):
                ATTACKS[name](spy, radius)
        rows.append(summary(name, torch.cat([spy.falls for spy in spies]), options.cutoff))
    header = ["Attack", "A tenth fall after", "Half fall after", f"Fallen within {options.cutoff}"]
    print_table(f"Queries to fall at l∞ {radius:g}", header, rows)


if __name__ == "__main__":
    main()
