"""The tables that the terminal and the page share."""

from typing import NamedTuple

from clip_disco.attacks.norms import Norm
from clip_disco.evaluation.results import Results, Row, WorstCase
from clip_disco.intervals import Estimate

NORMS: dict[Norm, str] = {"linf": "l∞", "l2": "l2", "l0": "l0"}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def radius(item: Row | WorstCase) -> str:
    return f"{NORMS[item.norm]} {item.epsilon:.4g}"


def headline(results: Results) -> Table:
    cases = {(case.defence, radius(case), case.opponent): case for case in results.worst_cases}

    def cell(row: Row, opponent: str) -> str:
        case = cases.get((row.defence, radius(row), opponent))  # type: ignore[arg-type]
        return str(Estimate(case.robust_accuracy, *case.interval)) if case else "not measured"

    groups: dict[tuple[str, str], list[Row]] = {}
    for row in results.rows:
        groups.setdefault((row.defence, radius(row)), []).append(row)
    return Table(
        f"Robust accuracy of {len(results.image_positions)} images under each one's worst attack (95% interval)",
        ["Defence", "Clean", "Radius", "Queries", "Opponent without a surrogate", "With a surrogate"],
        [
            [
                *_described(rows[0]),
                radius(rows[0]),
                f"{max(row.queries for row in rows):,}",
                cell(rows[0], "without a surrogate"),
                cell(rows[0], "with a surrogate"),
            ]
            for rows in groups.values()
        ],
    )


def every_run(results: Results) -> Table:
    return Table(
        f"Each attack, on {len(results.image_positions)} images",
        ["Defence", "Clean", "Attack", "Radius", "Robust (95% interval)", "Mean queries"],
        [[*_described(row), row.run, radius(row), *_measured(row)] for row in results.rows],
    )


def retries(results: Results) -> Table:
    counts = sorted({tries for case in results.worst_cases for tries in case.fooled_within})
    return Table(
        "Chance of at least one wrong answer, if the worst image is sent n times",
        ["Defence", "Radius", "Opponent", *(f"n = {tries:,}" for tries in counts)],
        [
            [case.defence, radius(case), case.opponent]
            + [
                f"{case.fooled_within[tries]:.1%}" if tries in case.fooled_within else "too few draws"
                for tries in counts
            ]
            for case in results.worst_cases
        ],
    )


def _described(row: Row) -> list[str]:
    return [f"{row.defence} ({row.setting})" if row.setting else row.defence, f"{row.clean_accuracy:.1%}"]


def _measured(row: Row) -> list[str]:
    if row.robust_accuracy is None or row.interval is None:
        return [row.status, ""]
    spent = f"{row.mean_queries:,.0f} of {row.queries:,}" if row.queries else "none"
    spent += f", {row.mean_answered:,.0f} answered" if row.queries and row.mean_answered is not None else ""
    spread = "" if row.trial_deviation is None else f" ± {100 * row.trial_deviation:.1f}"
    part = f" of {row.images} weakest" * row.is_partial
    return [f"{Estimate(row.robust_accuracy, *row.interval)}{spread}{part}", spent]
