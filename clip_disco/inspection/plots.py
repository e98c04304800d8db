"""The pictures of `inspect`."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from clip_disco.inspection.regions import EXTENT, Regions
from clip_disco.inspection.survey import Survey
from clip_disco.terminal import printable

MOST_NAMED_CLASSES = 30
MOST_CELLS = 1000  # along each side of the confusion matrix; more classes share cells
# Class names are users' text: `$` must not start a formula.
PLAIN_TEXT: Any = {"text.parse_math": False}


def plot_diversity(found: Survey, path: Path) -> None:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    bars, heat = figure.subplots(1, 2)
    bars.bar(range(len(found.js_from_ensemble)), found.js_from_ensemble)
    bars.set(title="Each particle against all", xlabel="Particle", ylabel="Jensen-Shannon divergence (nats)")
    figure.colorbar(heat.imshow(found.js_pairwise), label="nats")
    heat.set(title="Each pair", xlabel="Particle", ylabel="Particle")
    for axis in (bars.xaxis, heat.xaxis, heat.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    figure.savefig(path)


def plot_confusion(found: Survey, classes: list[str], path: Path) -> None:
    labels, answers, counts = np.array(found.confusion).T
    edges = np.linspace(-0.5, len(classes) - 0.5, min(len(classes), MOST_CELLS) + 1)
    matrix = np.histogram2d(labels, answers, (edges, edges), weights=counts)[0]
    with matplotlib.rc_context(PLAIN_TEXT):
        figure = Figure(figsize=(7.5, 6.5), layout="constrained")
        axes = figure.subplots()
        extent = (edges[0], edges[-1], edges[-1], edges[0])
        shares = matrix / matrix.sum(1, keepdims=True).clip(min=1)
        figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, extent=extent), label="Share of the class")
        axes.set(title=f"Disco, {found.router}: one answer for each image", xlabel="Answer", ylabel="Label")
        if len(classes) <= MOST_NAMED_CLASSES:
            axes.set_xticks(range(len(classes)), shortened(classes), rotation=45, ha="right")
            axes.set_yticks(range(len(classes)), shortened(classes))
            for label, answer, count in found.confusion:
                colour = "white" if shares[label, answer] > 0.5 else "black"
                axes.text(answer, label, str(count), ha="center", va="center", fontsize=7, color=colour)
        figure.savefig(path)


def plot_regions(regions: Regions, classes: list[str], path: Path) -> None:
    names = shortened(classes)
    answered, areas = np.unique(np.stack(list(regions.answers.values())), return_counts=True)
    palette = matplotlib.color_sequences["tab10"]
    coloured = list(dict.fromkeys([*regions.labels, *answered[np.argsort(-areas)].tolist()]))[: len(palette)]
    colours = np.ones((len(classes), 3))  # the rarest answers stay white
    colours[coloured] = np.array(palette)[: len(coloured)]
    with matplotlib.rc_context(PLAIN_TEXT):
        figure = Figure(figsize=(2.1 * len(regions.answers), 3.1), layout="constrained")
        tiles = figure.subplots(1, len(regions.answers), sharey=True)
        for axes, (title, answers) in zip(tiles, regions.answers.items(), strict=True):
            axes.imshow(colours[answers.numpy()], origin="lower", extent=EXTENT * 2, interpolation="nearest")
            axes.plot(0, 0, "k*")
            axes.set(title=title, xlabel=f"towards {names[regions.labels[1]]}")
        tiles[0].set_ylabel(f"towards {names[regions.labels[2]]}")
        handles = [Patch(color=colour, label=names[label]) for label, colour in zip(coloured, palette, strict=False)]
        figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
        figure.suptitle(f"Answers around an image of class {names[regions.labels[0]]} (star)")
        figure.savefig(path)


def shortened(classes: list[str]) -> list[str]:
    return [name if len(name) <= 24 else name[:23] + "…" for name in map(printable, classes)]
