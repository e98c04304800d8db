"""The attack plan. docs/plans.md describes each key."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    InstanceOf,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from clip_disco.attacks.base import Attack
from clip_disco.attacks.norms import Norm, check_radius
from clip_disco.attacks.settings import AttackOptions, StrategyName
from clip_disco.config.reading import OneOrMore, Radius, Settings
from clip_disco.config.recipe import Text
from clip_disco.config.study import SetStudy
from clip_disco.config.use import GuardLimits
from clip_disco.defences.external import ExternalSettings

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


class NoiseSettings(Settings):
    """A level that is not given is calibrated on validation images."""

    drop: Drops | None = None
    images: PositiveInt = 2000
    rnd: NonNegativeFloat | None = None
    rf: NonNegativeFloat | None = None
    rbc: NonNegativeFloat | None = None
    disco_rnd: NonNegativeFloat | None = None
    votes: Annotated[int, Field(ge=1, le=10_000)] = 100


class SurrogateSettings(Settings):
    """`surrogate=FOLDER` is short for `surrogate.set=FOLDER`."""

    set: Text | None = None
    source: Text | None = None  # of the images that the attacker trains his copy on
    epochs: PositiveFloat | None = None


def _as_section(value: Any) -> Any:
    return {"set": value} if value is None or isinstance(value, str) else value


class Plan(SetStudy, AttackOptions):
    attacks: Annotated[list[InstanceOf[Attack]], Field(min_length=1)] | None = None
    strategies: OneOrMore[StrategyName] | None = None
    defences: OneOrMore[Text] | None = None
    target: Text | NonNegativeInt | None = None
    baseline: Text | None = None
    surrogate: Annotated[SurrogateSettings, BeforeValidator(_as_section)] = SurrogateSettings()
    epsilons: Radii = Field(default=DEFAULT_RADII)
    images: PositiveInt | None = None
    minutes: PositiveFloat = 20.0
    shortcuts: bool = True
    clean_images: NonNegativeInt = 256
    trials: Annotated[int, Field(ge=1, le=1000)] = 1
    curve_points: Annotated[int, Field(ge=0, le=20)] = 4
    precision: Literal["auto", "fp32"] = "auto"
    noise: NoiseSettings = NoiseSettings()
    guard: GuardLimits = GuardLimits()
    model: ExternalSettings = ExternalSettings()

    @property
    def takes_shortcuts(self) -> bool:
        """Whoever names attacks or repeats them wants each one's own figure."""
        return self.shortcuts and not (self.attacks or self.strategies) and self.trials == 1

    @property
    def radii(self) -> dict[Norm, list[float]]:
        """A plain list belongs to the one norm of the attacks."""
        if isinstance(self.epsilons, dict):
            return self.epsilons
        return {self.attacks[0].norm if self.attacks else "linf": self.epsilons}

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        norms = list(dict.fromkeys(attack.norm for attack in self.attacks or ()))
        if missing := [norm for norm in norms if norm not in self.radii]:
            example = ", ".join(f"{norm}: [...]" for norm in norms)
            raise ValueError(f"epsilons: these attacks need {missing[0]} radii. Write epsilons={{{example}}}")
        for norm, radii in self.radii.items():
            for radius in radii:
                check_radius(norm, radius, "epsilons")
        lists = [(key, getattr(self, key) or []) for key in ("attacks", "strategies", "defences")]
        for key, values in (*lists, *(("epsilons", radii) for radii in self.radii.values())):
            if len(set(map(repr, values))) < len(values):
                raise ValueError(f"{key}: a value is listed twice")
        return self

    def as_json(self, attacks: list[Attack]) -> dict[str, Any]:
        """As a plan file would hold it, with the settings of the `attacks` that ran."""
        names = [attack.title() for attack in self.attacks or ()] or None
        sections = {attack.plan_key(): fields for attack in attacks if (fields := attack.model_dump(mode="json"))}
        return self.model_dump(mode="json", exclude={"attacks", "sections"}) | {"attacks": names} | sections
