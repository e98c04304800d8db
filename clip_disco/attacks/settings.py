"""The settings of one run: an attack, the strategy that wraps its oracle, and the protocol. See docs/attacks.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, InstanceOf, PositiveInt, model_validator

from clip_disco.attacks.base import ATTACKS, Attack, Share, SurrogateKind
from clip_disco.attacks.noise_filters import Denoiser, Matcher, NoiseFilter
from clip_disco.attacks.norms import check_radius
from clip_disco.attacks.oracle import Oracle
from clip_disco.attacks.rng import Rng
from clip_disco.attacks.strategies import Averaging, Filtering, LargeSteps, Remeasuring, Reversing
from clip_disco.attacks.transfer import Transfer, TransferLinf
from clip_disco.config.reading import OneOrMore, Radius, Seed, Settings, as_list, validate
from clip_disco.config.use import Answer
from clip_disco.errors import DiscoError

AGAINST_NOISE = ("eot", "eot-long", "remeasure", "match", "denoise")
STRATEGY_PARTS = ("transfer-start", *AGAINST_NOISE, "reverse", "large-steps")
EXCLUSIVE_PARTS = ({"eot", "eot-long", "match"}, {"match", "denoise"})


def _joined(parts: set[str]) -> str:
    return "+".join(part for part in STRATEGY_PARTS if part in parts) or "plain"


def _canonical_strategy(strategy: str) -> str:
    parts = {part.strip() for part in strategy.split("+")} - {"plain"}
    if not parts <= set(STRATEGY_PARTS):
        raise ValueError(f"should be plain, or some of {', '.join(STRATEGY_PARTS)} joined by +")
    for exclusive in EXCLUSIVE_PARTS:
        if len(parts & exclusive) > 1:
            raise ValueError(f"{' and '.join(sorted(parts & exclusive))} do not combine")
    return _joined(parts)


def effective_strategy(strategy: str, attack: Attack | type[Attack], is_random: bool) -> str:
    """`strategy` without the parts that would change nothing, or only waste queries on a deterministic model."""
    return _joined((set(strategy.split("+")) & attack.strategies) - set(() if is_random else AGAINST_NOISE))


StrategyName = Annotated[str, AfterValidator(_canonical_strategy)]


class EotSettings(Settings):
    samples: Annotated[int, Field(ge=2, le=10_000)] = 10


class DenoiseSettings(Settings):
    samples: Annotated[int, Field(ge=4, le=1000)] = 40


class LargeStepSettings(Settings):
    share: Share = 0.02


class AttackOptions(Settings):
    """The keys that a plan and `clip_disco.evaluate` share. Any other key is a section with an attack's fields."""

    queries: PositiveInt = 1000
    draws: PositiveInt = 50
    batch_size: PositiveInt = 128
    seed: Seed = 0
    answer: Answer = "scores"
    quantize: bool = False
    protocol: Literal["strict", "paper"] = "strict"
    eot: EotSettings = EotSettings()
    denoise: DenoiseSettings = DenoiseSettings()
    large_steps: LargeStepSettings = LargeStepSettings()
    sections: dict[str, Any] = Field(default={})

    @model_validator(mode="before")
    @classmethod
    def _make_attacks(cls, values: Any) -> Any:
        """Turn the names and classes under `attack` or `attacks` into objects, with the fields of their sections."""
        own = {key: value for key, value in values.items() if key in cls.model_fields}
        sections = own["sections"] = own.get("sections", {}) | {key: values[key] for key in values if key not in own}
        kinds = list(ATTACKS.built_in.values())

        def made(attack: Any, key: str) -> Attack:
            if not isinstance(attack, Attack):
                try:
                    kinds.append(ATTACKS[attack] if isinstance(attack, str) else ATTACKS.checked(attack, repr(attack)))
                except DiscoError as error:
                    raise ValueError(f"{key}: {error}") from None
                attack = _with_section(kinds[-1], sections)
            return attack.as_in_paper() if values.get("protocol") == "paper" else attack

        if "attack" in own:
            own["attack"] = made(own["attack"], "attack")
        if (listed := own.get("attacks")) is not None:
            own["attacks"] = [made(one, "attacks") for one in as_list(listed)]
        by_section = {kind.plan_key(): kind for kind in kinds}
        for key in sections:
            if key not in by_section and key not in values.get("sections", ()):
                raise ValueError(f"{key}: unknown key")
            if key in by_section:
                _with_section(by_section[key], sections)
        return own


def _with_section(kind: type[Attack], sections: dict[str, Any]) -> Any:
    try:
        return validate(kind, sections.get(kind.plan_key(), {}))
    except DiscoError as error:
        is_section = isinstance(sections.get(kind.plan_key(), {}), dict)
        raise ValueError(f"{kind.plan_key()}{'.' if is_section else ''}{error}") from None


class AttackSettings(AttackOptions):
    """One run of one attack. A score attack with several radii runs on each image once for each, side by side."""

    attack: InstanceOf[Attack]
    strategy: StrategyName = "plain"
    epsilon: OneOrMore[Radius]

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        for radius in self.epsilon:
            check_radius(self.attack.norm, radius, "epsilon")
        if self.attack.norm == "l0" and self.runs > 1:
            raise ValueError(f"{self.attack.title()} takes one radius at a time")
        if self.repeats > self.budget > 0:
            raise ValueError(f"eot.samples is {self.repeats}, more than the {self.budget} queries of the budget")
        return self

    def uses(self, part: str) -> bool:
        return part in self.strategy.split("+")

    @property
    def repeats(self) -> int:
        """How many answers are averaged for each of the attack's questions."""
        return self.eot.samples if self.uses("eot") or self.uses("eot-long") else 1

    @property
    def budget(self) -> int:
        return 0 if self.attack.sees == "nothing" else self.queries * (self.repeats if self.uses("eot-long") else 1)

    @property
    def runs(self) -> int:
        """How many times each image is attacked: one run of a label attack serves all radii."""
        return 1 if self.attack.sees == "labels" else len(self.epsilon)

    @property
    def start(self) -> Transfer | None:
        """The attack whose result this one starts from."""
        return _with_section(TransferLinf, self.sections) if self.uses("transfer-start") else None

    @property
    def surrogate(self) -> SurrogateKind | None:
        return (self.start or self.attack).surrogate

    def noise_filter(self, images: int) -> NoiseFilter | None:
        kind = Denoiser if self.uses("denoise") else Matcher if self.uses("match") else None
        return kind and kind(images, max(2, min(self.denoise.samples, self.budget // 4)))

    def wrapped(self, oracle: Oracle, rng: Rng) -> Any:
        """`oracle` inside the strategy's parts, ready for the attack."""
        outer: Any = Averaging(oracle, self.repeats) if self.repeats > 1 else oracle
        if noise_filter := self.noise_filter(len(oracle.clean)):
            outer = Filtering(outer, noise_filter)
        if self.uses("reverse"):
            outer = Reversing(outer)
        if self.uses("remeasure"):
            outer = Remeasuring(outer)
        if self.uses("large-steps"):
            outer = LargeSteps(outer, self.large_steps.share)
        if self.start:
            self.start.run(outer, rng)
            outer.move(outer.everyone, outer.best.clone())
        return outer

    def decisive(self) -> tuple:
        """All that decides the outcome at one radius, and nothing that only other runs read."""
        filters = self.noise_filter(1)
        strategy = self.repeats, filters and filters.samples, self.uses("large-steps") and self.large_steps, self.start
        shown = self.budget and (self.attack.sees == "scores" and self.answer, self.protocol)
        return self.attack, self.strategy, strategy, self.budget, shown, self.quantize, self.draws, self.seed
