"""The attack plan and the options of `inspect`. docs/attacks.md and docs/inspect.md describe each key."""

from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from clip_disco.config.reading import OneOrMore, Seed, Settings
from clip_disco.config.recipe import Text

AttackName = Literal["square-linf"]
DefenceName = Literal["single", "ensemble", "disco"]


def _parse_fraction(value: Any) -> Any:
    if not isinstance(value, str) or "/" not in value:
        return value
    try:
        return float(Fraction(value.replace(" ", "")))
    except (ValueError, ZeroDivisionError):
        raise ValueError("should be a number or a fraction such as 8/255") from None


Epsilon = Annotated[float, Field(gt=0, le=1), BeforeValidator(_parse_fraction)]


class SquareSettings(Settings):
    start_area: Annotated[float, Field(gt=0, le=1)] = 0.05


class AttackSettings(Settings):
    """One attack at one budget: the arguments of `clip_disco.evaluate`."""

    attack: AttackName
    epsilon: Epsilon
    queries: PositiveInt
    draws: PositiveInt
    batch_size: PositiveInt
    seed: Seed
    square: SquareSettings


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


class Plan(SetStudy):
    attacks: OneOrMore[AttackName] = Field(default=["square-linf"])
    strategies: OneOrMore[Literal["plain"]] = Field(default=["plain"])
    defences: OneOrMore[DefenceName] = Field(default=["single", "ensemble", "disco"])
    baseline: Text | None = None
    answer: Literal["scores"] = "scores"
    epsilons: OneOrMore[Epsilon] = Field(default=[0.05])
    queries: PositiveInt = 1000
    images: PositiveInt = 32
    draws: PositiveInt = 50
    batch_size: PositiveInt = 128
    precision: Literal["auto", "fp32"] = "auto"
    square: SquareSettings = SquareSettings()

    @model_validator(mode="after")
    def _no_repeats(self) -> Self:
        for key in ("attacks", "defences", "epsilons"):
            if len(set(getattr(self, key))) < len(getattr(self, key)):
                raise ValueError(f"{key}: a value is listed twice")
        return self


class Inspection(SetStudy):
    images: NonNegativeInt | None = None
    draws: PositiveInt = 1000
    region_image: NonNegativeInt = 0
    region_steps: Annotated[int, Field(ge=0, le=301)] | None = None
