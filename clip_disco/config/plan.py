"""The attack plan and the options of `inspect`. docs/plans.md and docs/inspect.md describe each key."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from clip_disco.config.attack import KINDS, AttackName, AttackOptions, Norm, Output, Strategy, check_radius
from clip_disco.config.reading import OneOrMore, Radius, Seed, Settings
from clip_disco.config.recipe import Text

DefenceName = Literal[
    "single", "ensemble", "disco", "disco-subset", "disco-rnd", "rnd", "rf", "aaa", "aaa-sine", "rbc", "model"
]
ON_THE_BASELINE = ("single", "rnd", "rf", "aaa", "aaa-sine", "rbc")
Drop = Annotated[float, Field(ge=0, lt=1)]
Drops = Annotated[
    Annotated[Drop, Tag("<one>")] | Annotated[dict[Literal["rnd", "rf", "rbc", "disco-rnd"], Drop], Tag("<each>")],
    Discriminator(lambda value: "<each>" if isinstance(value, dict) else "<one>"),
]
Radii = Annotated[
    Annotated[OneOrMore[Radius], Tag("<list>")]
    | Annotated[dict[Norm, OneOrMore[Radius]], Field(min_length=1), Tag("<by norm>")],
    Discriminator(lambda value: "<by norm>" if isinstance(value, dict) else "<list>"),
]
DEFAULT_RADII: dict[Norm, list[float]] = {"linf": [0.05]}  # the others depend on the size of the images
Side = Annotated[int, Field(ge=1, le=4096)]


class HeldOutData(Settings):
    """Which images to measure a set on. Unset keys come from the set's own recipe."""

    source: Text | None = None
    subset: Text | None = None
    image_column: Text | None = None
    label_column: Text | None = None
    split: Literal["test", "validation", "all"] = "test"


class SetStudy(Settings):
    """The keys of every command that measures a saved set."""

    output_dir: Text | None = None
    seed: Seed = 0
    data: HeldOutData = HeldOutData()
    router: dict[str, Any] = Field(default={})
    pretrained: Text | None = None


class NoiseSettings(Settings):
    """A level that is not given is calibrated on validation images."""

    drop: Drops | None = None
    images: PositiveInt = 2000
    rnd: NonNegativeFloat | None = None
    rf: NonNegativeFloat | None = None
    rbc: NonNegativeFloat | None = None
    disco_rnd: NonNegativeFloat | None = None
    votes: Annotated[int, Field(ge=1, le=10_000)] = 100


class OutsideSettings(Settings):
    """About the model that `--model` names. Its name is no key, because a plan file must never run code."""

    output: Output = "logits"
    is_random: bool | None = None
    image_size: Side | tuple[Side, Side] | None = None
    greyscale: bool = False


class Plan(SetStudy, AttackOptions):
    attacks: OneOrMore[AttackName] | None = None
    strategies: OneOrMore[Strategy] | None = None
    defences: OneOrMore[DefenceName] | None = None
    baseline: Text | None = None
    surrogate: Text | None = None
    epsilons: Radii = Field(default=DEFAULT_RADII)
    images: PositiveInt | None = None
    minutes: PositiveFloat = 20.0
    clean_images: NonNegativeInt = 256
    trials: Annotated[int, Field(ge=1, le=1000)] = 1
    curve_points: Annotated[int, Field(ge=0, le=20)] = 4
    precision: Literal["auto", "fp32"] = "auto"
    noise: NoiseSettings = NoiseSettings()
    model: OutsideSettings = OutsideSettings()

    @property
    def radii(self) -> dict[Norm, list[float]]:
        """A plain list belongs to the one norm of the attacks."""
        if isinstance(self.epsilons, dict):
            return self.epsilons
        return {KINDS[self.attacks[0]].norm if self.attacks else "linf": self.epsilons}

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        norms = list(dict.fromkeys(KINDS[attack].norm for attack in self.attacks or ()))
        if missing := [norm for norm in norms if norm not in self.radii]:
            example = ", ".join(f"{norm}: [...]" for norm in norms)
            raise ValueError(f"epsilons: these attacks need {missing[0]} radii. Write epsilons={{{example}}}")
        for norm, radii in self.radii.items():
            for radius in radii:
                check_radius(norm, radius, "epsilons")
        lists = [(key, getattr(self, key) or []) for key in ("attacks", "strategies", "defences")]
        for key, values in (*lists, *(("epsilons", radii) for radii in self.radii.values())):
            if len(set(values)) < len(values):
                raise ValueError(f"{key}: a value is listed twice")
        return self


class Inspection(SetStudy):
    images: NonNegativeInt | None = None
    draws: PositiveInt = 1000
    region_image: NonNegativeInt = 0
    region_steps: Annotated[int, Field(ge=0, le=301)] | None = None
