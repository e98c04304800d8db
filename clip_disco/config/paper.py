"""The index of the paper's experiments, and the options of `paper`. docs/paper.md describes each key."""

from typing import Literal

from pydantic import Field, PositiveInt

from clip_disco.config.reading import OneOrMore, Settings
from clip_disco.config.recipe import ObjectiveName, Text

PaperRecipe = Literal["mnist", "cifar10", "stl10", "imagenet_clip"]
Measure = Literal["robustness", "accuracy", "cost"]


class Run(Settings):
    """One measurement of each recipe, trained with each objective."""

    recipes: OneOrMore[PaperRecipe] = Field(default=["cifar10"])
    objectives: OneOrMore[ObjectiveName] = Field(default=["svgd+"])
    particles: PositiveInt | None = None
    sizes: OneOrMore[PositiveInt] | None = None
    measure: Measure = "robustness"
    plan: Text | None = None
    keys: list[Text] = Field(default=[])
    defences: OneOrMore[Text] | None = None
    surrogate: bool = False


class Experiment(Settings):
    names: list[Text]
    title: Text
    runs: list[Run]


class Index(Settings):
    plan_keys: dict[PaperRecipe, list[Text]]
    experiments: list[Experiment]


class PublishedTable(Settings):
    recipe: PaperRecipe
    attack: Text
    radii: list[float]
    figures: dict[str, list[float]]  # for each row, in percent


class Published(Settings):
    tables: dict[str, list[PublishedTable]]


class Reproduction(Settings):
    output_dir: Text = "runs/paper"
    recipes: OneOrMore[PaperRecipe] | None = None
    objectives: OneOrMore[ObjectiveName] | None = None
    sizes: OneOrMore[PositiveInt] | None = None
    sources: dict[PaperRecipe, Text] = Field(default={})
    dry_run: bool = False
