"""The attacks, the strategies that wrap them, and their settings. docs/attacks.md describes each."""

import re
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from clip_disco.config.reading import OneOrMore, Radius, Seed, Settings

Norm = Literal["linf", "l2", "l0"]
Output = Literal["logits", "probabilities", "labels"]
AttackName = Literal[
    "square-linf",
    "square-l2",
    "nes-linf",
    "nes-l2",
    "signhunter-linf",
    "signhunter-l2",
    "sparse-rs",
    "pbo",
    "hopskipjump",
    "spaevo",
    "rays",
    "transfer",
    "transfer-l2",
    "transfer-momentum",
]

AGAINST_NOISE = ("eot", "eot-long", "remeasure", "match", "denoise")
STRATEGY_PARTS = ("transfer-start", *AGAINST_NOISE, "reverse", "large-steps")
EXCLUSIVE_PARTS = ({"eot", "eot-long", "match"}, {"match", "denoise"})
_AVERAGING = frozenset({"eot", "eot-long"})
_CLIMBING = frozenset(STRATEGY_PARTS)


class AttackKind(NamedTuple):
    norm: Norm
    sees: Literal["scores", "labels", "nothing"]
    strategies: frozenset[str] = frozenset()  # the parts of a strategy that change this attack
    needs_surrogate: bool = False


KINDS: dict[AttackName, AttackKind] = {
    "square-linf": AttackKind("linf", "scores", _CLIMBING),
    "square-l2": AttackKind("l2", "scores", _CLIMBING),
    "nes-linf": AttackKind("linf", "scores", _CLIMBING - {"remeasure"}),
    "nes-l2": AttackKind("l2", "scores", _CLIMBING - {"remeasure"}),
    "signhunter-linf": AttackKind("linf", "scores", _CLIMBING),
    "signhunter-l2": AttackKind("l2", "scores", _CLIMBING),
    "sparse-rs": AttackKind("l0", "scores", _CLIMBING - {"transfer-start"}),
    "pbo": AttackKind("linf", "scores", _CLIMBING - {"reverse", "large-steps"}, needs_surrogate=True),
    "hopskipjump": AttackKind("l2", "labels", _AVERAGING | {"large-steps"}),
    "spaevo": AttackKind("l0", "labels", _AVERAGING),
    "rays": AttackKind("linf", "labels", _AVERAGING | {"large-steps"}),
    "transfer": AttackKind("linf", "nothing", needs_surrogate=True),
    "transfer-l2": AttackKind("l2", "nothing", needs_surrogate=True),
    "transfer-momentum": AttackKind("linf", "nothing", needs_surrogate=True),
}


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


def effective_strategy(strategy: str, attack: AttackName, is_random: bool) -> str:
    """`strategy` without the parts that would change nothing, or only waste queries on a deterministic model."""
    return _joined((set(strategy.split("+")) & KINDS[attack].strategies) - set(() if is_random else AGAINST_NOISE))


def uses_surrogate(attack: AttackName, strategy: str) -> bool:
    return KINDS[attack].needs_surrogate or "transfer-start" in strategy.split("+")


def _known_answer(answer: str) -> str:
    if top := re.fullmatch(r"top-?([1-9]\d{0,8})", answer):
        return f"top-{top[1]}"
    if answer not in ("scores", "label"):
        raise ValueError("should be scores, label, or top-K such as top-5")
    return answer


def check_radius(norm: Norm, radius: float, key: str) -> None:
    if norm == "linf" and radius > 1:
        raise ValueError(f"{key}: l-infinity radii are in [0, 1] pixel units, got {radius:g}; is it {radius:g}/255?")
    if norm == "l0" and radius != int(radius):
        raise ValueError(f"{key}: an l0 radius is a whole number of pixels, got {radius:g}")


Strategy = Annotated[str, AfterValidator(_canonical_strategy)]
Answer = Annotated[str, AfterValidator(_known_answer)]
Share = Annotated[float, Field(gt=0, le=1)]


class SquareSettings(Settings):
    start_area: Share = 0.8


class NesSettings(Settings):
    pairs: PositiveInt = 10
    probe: PositiveFloat = 0.5
    step: PositiveFloat = 0.3
    momentum: Annotated[float, Field(ge=0, le=1)] = 0.9


class SparseRsSettings(Settings):
    start_share: Share = 0.3


class HopSkipJumpSettings(Settings):
    probes: PositiveInt = 100


class PboSettings(Settings):
    grid: PositiveInt = 56
    starts: PositiveInt = 20
    steps: PositiveInt = 50


class TransferSettings(Settings):
    steps: PositiveInt = 20


class EotSettings(Settings):
    samples: Annotated[int, Field(ge=2, le=10_000)] = 10


class DenoiseSettings(Settings):
    samples: Annotated[int, Field(ge=4, le=1000)] = 40


class LargeStepSettings(Settings):
    share: Share = 0.02


class AttackOptions(Settings):
    """The keys that a plan and `clip_disco.evaluate` share."""

    queries: PositiveInt = 1000
    draws: PositiveInt = 50
    batch_size: PositiveInt = 128
    seed: Seed = 0
    answer: Answer = "scores"
    quantize: bool = False
    square: SquareSettings = SquareSettings()
    nes: NesSettings = NesSettings()
    sparse_rs: SparseRsSettings = SparseRsSettings()
    hopskipjump: HopSkipJumpSettings = HopSkipJumpSettings()
    pbo: PboSettings = PboSettings()
    transfer: TransferSettings = TransferSettings()
    eot: EotSettings = EotSettings()
    denoise: DenoiseSettings = DenoiseSettings()
    large_steps: LargeStepSettings = LargeStepSettings()


class AttackSettings(AttackOptions):
    """One run of one attack. A score attack with several radii runs on each image once for each, side by side."""

    attack: AttackName
    strategy: Strategy = "plain"
    epsilon: OneOrMore[Radius]

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        for radius in self.epsilon:
            check_radius(self.kind.norm, radius, "epsilon")
        if self.kind.norm == "l0" and self.runs > 1:
            raise ValueError(f"{self.attack} takes one radius at a time")
        if self.repeats > self.budget > 0:
            raise ValueError(f"eot.samples is {self.repeats}, more than the {self.budget} queries of the budget")
        return self

    @property
    def kind(self) -> AttackKind:
        return KINDS[self.attack]

    def uses(self, part: str) -> bool:
        return part in self.strategy.split("+")

    @property
    def repeats(self) -> int:
        """How many answers are averaged for each of the attack's questions."""
        return self.eot.samples if self.uses("eot") or self.uses("eot-long") else 1

    @property
    def budget(self) -> int:
        return 0 if self.kind.sees == "nothing" else self.queries * (self.repeats if self.uses("eot-long") else 1)

    @property
    def runs(self) -> int:
        """How many times each image is attacked: one run of a label attack serves all radii."""
        return 1 if self.kind.sees == "labels" else len(self.epsilon)

    @property
    def smallest_step(self) -> float:
        """The least share of the image that a step changes. Smaller ones drown in a defence's noise."""
        return self.large_steps.share if self.uses("large-steps") else 0.0
