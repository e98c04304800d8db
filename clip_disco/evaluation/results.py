"""The contents of `results.json`. docs/reports.md describes each field."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from clip_disco.config.attack import AttackName, Norm, uses_surrogate
from clip_disco.config.reading import Settings, validate
from clip_disco.errors import DiscoError

RESULTS = "results.json"
Interval = tuple[float, float]


class CurvePoint(Settings):
    queries: int
    robust_accuracy: float
    interval: Interval


class Row(Settings):
    defence: str
    router: str
    noise: float | None = None
    attack: AttackName
    strategy: str
    norm: Norm = "linf"
    epsilon: float
    queries: int
    images: int
    clean_accuracy: float
    clean_interval: Interval
    clean_images: int
    status: Literal["measured", "n/a"] = "measured"
    reason: str | None = None
    robust_accuracy: float | None = None
    interval: Interval | None = None
    spread: float | None = None
    scoring: str | None = None
    query_precision: str | None = None
    mean_queries: float | None = None
    curve: list[CurvePoint] = Field(default=[])
    image_scores: list[float] = Field(default=[])
    image_queries: list[int] = Field(default=[])
    trial_scores: list[list[float]] = Field(default=[])
    files: list[str] = Field(default=[])

    @property
    def uses_surrogate(self) -> bool:
        return uses_surrogate(self.attack, self.strategy)

    @property
    def setting(self) -> str:
        return self.router if self.noise is None else f"noise {self.noise:.3g}"

    @property
    def run(self) -> str:
        return self.attack if self.strategy == "plain" else f"{self.attack}, {self.strategy}"


class WorstCase(Settings):
    """Each image's lowest score under any attack within the radius."""

    defence: str
    norm: Norm
    epsilon: float
    opponent: Literal["without a surrogate", "with a surrogate"]
    queries: int
    images: int
    robust_accuracy: float
    interval: Interval
    fooled_within: dict[int, float]
    image_scores: list[float]
    image_attacks: list[str]


class Results(Settings):
    set: str
    plan: dict[str, Any]
    complete: bool = True
    image_positions: list[int]
    image_classes: list[str] = Field(default=[])
    images_dropped: int
    clean_file: str | None = None
    notes: list[str]
    worst_cases: list[WorstCase] = Field(default=[])
    rows: list[Row]


def read_results(path: Path) -> Results:
    if not path.is_file():
        raise DiscoError(f"{path}: no such file. `clip-disco attack` writes it.")
    try:
        return validate(Results, json.loads(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise DiscoError(f"{path} is not a results file that this release reads: {error}") from None
