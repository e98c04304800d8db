"""The few plain sentences with which every report opens."""

from collections.abc import Iterator, Sequence

from clip_disco.evaluation.results import Results, Row, WorstCase
from clip_disco.evaluation.worst_case import case_difference, lowest_scores
from clip_disco.intervals import Estimate, accuracy_estimate
from clip_disco.reports.tables import radius

UNFINISHED = "This run is unfinished, so its figures lack attacks and are too high. Run the same command to resume it."
OPPONENTS = {"without a surrogate": "who only sends queries", "with a surrogate": "who also has a surrogate"}
WITHOUT_QUERIES = {
    "given": "With no query at all, transfer from the surrogate leaves {}.",
    "copy": "With no query at all, transfer from the attacker's own copy of the set leaves {}.",
    "victim": "For reference, an opponent who has the weights leaves {}.",
}


def verdict(results: Results, warnings: Sequence[str] = ()) -> list[str]:
    """Paragraphs. Every bracket is a 95% interval."""
    paragraphs = [*warnings, *([] if results.complete else [UNFINISHED])]
    attacked = len(results.image_positions)
    for defence in results.headline:
        if not (rows := [row for row in results.rows if row.defence == defence]):
            continue
        clean = _percent(Estimate(rows[0].clean_accuracy, *rows[0].clean_interval))
        paragraphs.append(
            f"{defence} is right on {clean} of {rows[0].clean_images:,} clean images. {attacked:,} images that "
            f"every defence always gets right were attacked. Brackets are 95% intervals."
        )
        for name in dict.fromkeys(map(radius, rows)):
            measured = [row for row in rows if radius(row) == name and row.status != "n/a"]
            cases = [case for case in results.worst_cases if (case.defence, radius(case)) == (defence, name)]
            sentences = [sentence for case in cases for sentence in _about_case(results, case)]
            paragraphs.append(" ".join([*sentences, *_without_queries(measured)]) or f"No attack applied at {name}.")
    if counts := [f"{name} was sent {count:,} images" for name, count in results.requests.items()]:
        paragraphs.append(f"Counting scoring and every check, {' and '.join(counts)} in this run.")
    return paragraphs


def _about_case(results: Results, case: WorstCase) -> Iterator[str]:
    left, budget = Estimate(case.robust_accuracy, *case.interval), f"{case.queries:,} queries for each attack"
    sentence = f"At {radius(case)}, an opponent {OPPONENTS[case.opponent]} leaves {_percent(left)}"
    sentence += f" after {budget}" if case.queries else ""
    if results.images_dropped and case.over_all_images is not None and case.over_all_interval:
        over_all, count = Estimate(case.over_all_images, *case.over_all_interval), results.images_dropped
        sentence += f", or {_percent(over_all)} of all images if the {count:,} unreliable ones count as lost"
    yield f"{sentence}."
    if case.opponent == "without a surrogate" and any(row.image_falls for row in results.rows):
        if (tenth := case.tenth_falls_after) is None:
            yield "Fewer than a tenth of the images fall."
        else:
            half = (
                "fewer than half ever do" if case.half_falls_after is None else f"half after {case.half_falls_after:,}"
            )
            yield f"A tenth of the images have fallen after {tenth:,} queries, and {half}."
    differences = [
        f"{_points(difference)} against {role}"
        for role, other in results.baselines.items()
        if other != case.defence and (difference := case_difference(results, case, other))
    ]
    if differences:
        yield f"On the same images, that is {' and '.join(differences)}."


def _without_queries(rows: Sequence[Row]) -> Iterator[str]:
    for kind, sentence in WITHOUT_QUERIES.items():
        if found := [row for row in rows if row.surrogate == kind and not row.queries]:
            yield sentence.format(_percent(accuracy_estimate(lowest_scores(found).mean(0))))


def _percent(estimate: Estimate) -> str:
    return f"{estimate.mean:.1%} ({100 * estimate.low:.1f} to {100 * estimate.high:.1f})"


def _points(estimate: Estimate) -> str:
    return f"{100 * estimate.mean:+.1f} points ({100 * estimate.low:+.1f} to {100 * estimate.high:+.1f})"
