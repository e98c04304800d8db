"""The contents of `results.json`. docs/reports.md describes each field."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field

from clip_disco.attacks.base import ATTACKS, Sees, SurrogateKind
from clip_disco.attacks.norms import Norm
from clip_disco.config.reading import Settings, validate
from clip_disco.errors import DiscoError

RESULTS = "results.json"
NO_DEFENCE, RF = "no defence", "RF"
LOST = 0.1  # an image with no higher score is spared the later attacks of the suite, and then counts as 0
Interval = tuple[float, float]


class CurvePoint(Settings):
    queries: int
    robust_accuracy: float
    interval: Interval


class Row(Settings):
    model_config = ConfigDict(serialize_by_alias=True)

    defence: str
    router: str
    noise: float | None = None
    attack: str
    attack_settings: dict[str, Any] = Field(default={})
    strategy: str
    sees: Sees = "scores"
    surrogate: SurrogateKind | None = None
    norm: Norm = "linf"
    epsilon: float
    queries: int
    images: int
    clean_accuracy: float
    clean_interval: Interval
    clean_images: int
    status: Literal["measured", "n/a", "not needed"] = "measured"
    reason: str | None = None
    robust_accuracy: float | None = None
    interval: Interval | None = None
    trial_deviation: float | None = Field(default=None, alias="spread")
    scoring: str | None = None
    query_precision: str | None = None
    mean_queries: float | None = None
    mean_answered: float | None = None  # behind a guard
    curve: list[CurvePoint] = Field(default=[])
    image_scores: list[float | None] = Field(default=[])  # None where an image was spared
    image_queries: list[int] = Field(default=[])
    image_falls: list[int | None] = Field(default=[])
    trial_scores: list[list[float]] = Field(default=[])
    files: list[str] = Field(default=[])

    def scores_or(self, spared: float) -> list[float]:
        return [spared if score is None else score for score in self.image_scores]

    @property
    def is_partial(self) -> bool:
        """Then its figures are for the weakest images that earlier attacks left, and compare with no other row's."""
        return None in self.image_scores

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
    over_all_images: float | None = None  # with those that were dropped counted as lost
    over_all_interval: Interval | None = None
    tenth_falls_after: int | None = None
    half_falls_after: int | None = None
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
    set_digests: dict[str, str] = Field(default={})  # of each saved set, by its path from the results
    headline: list[str] = Field(default=[])  # the defences that the verdict is about
    baselines: dict[str, str] = Field(default={})  # the rows that it compares them with
    requests: dict[str, int] = Field(default={})  # every image that other people's models were sent
    notes: list[str]
    worst_cases: list[WorstCase] = Field(default=[])
    rows: list[Row]


def read_results(path: Path) -> Results:
    if not path.is_file():
        raise DiscoError(f"{path}: no such file. `clip-disco attack` writes it.")
    try:
        return _upgraded(validate(Results, json.loads(path.read_bytes())))
    except (ValueError, RecursionError) as error:
        raise DiscoError(f"{path} is not a results file that this release reads: {error}") from None


def _upgraded(results: Results) -> Results:
    """Before 0.4.0, a row said only by its names what its attack saw and what its defence was for."""
    if results.headline:
        return results
    rows = []
    for row in results.rows:
        attack = ATTACKS[row.attack]
        surrogate = "given" if "transfer-start" in row.strategy else attack.surrogate
        rows.append(row.model_copy(update={"sees": attack.sees, "surrogate": surrogate}))
    names = list(dict.fromkeys(row.defence for row in rows))
    baselines = {role: name for role, name in ((NO_DEFENCE, "single"), (RF, "rf")) if name in names}
    headline = [name for name in names if name not in ("single", "rf", "ensemble")] or names
    return results.model_copy(update={"rows": rows, "baselines": baselines, "headline": headline})
