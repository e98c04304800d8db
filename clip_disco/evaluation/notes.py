"""What a reader must know about a run to read its figures rightly."""

from collections.abc import Mapping, Sequence

from clip_disco.config.plan import Plan
from clip_disco.defences.base import Defence
from clip_disco.evaluation.jobs import Job
from clip_disco.evaluation.selection import Selection


def run_notes(
    plan: Plan, chosen: Selection, wanted: int, jobs: Sequence[Job], defences: Mapping[str, Defence]
) -> list[str]:
    count, scanned = len(chosen.positions), len(next(iter(chosen.clean_scores.values())))
    shown = {"scores": "all scores", "label": "only the label"}.get(plan.answer, f"the {plan.answer} scores")
    notes = [
        f"Robust accuracy is over {count} {plan.data.split} images that every defence always classifies correctly; "
        f"{chosen.dropped} others were dropped. Clean accuracy is over the {scanned} images scanned.",
        f"Attacks are untargeted. An answer shows {shown}{', and queries have 8 bits' * plan.quantize}.",
    ]
    if chosen.unreadable:
        notes.append(f"{len(chosen.unreadable)} unreadable images were left out. {' '.join(chosen.unreadable[:5])}")
    if count < wanted:
        notes.append(f"The plan asks for {wanted} images, but the data has only {count} reliable ones.")
    if plan.trials > 1:
        notes.append(f"Figures are means of {plan.trials} trials; ± is the standard deviation between trials.")
    adapted = {job.defence for job in jobs if job.settings.strategy != "plain" and not job.obstacle}
    misleading = [name for name, defence in defences.items() if defence.is_random or name.startswith("aaa")]
    if unchallenged := [name for name in misleading if name not in adapted]:
        notes.append(
            f"No attack here adapts to {', '.join(unchallenged)}: read those figures as upper bounds. "
            f"Without `attacks` and `strategies`, the standard suite runs ones that do."
        )
    notes += dict.fromkeys(
        f"n/a: {job.settings.attack} on {job.defence}, as {job.obstacle}." for job in jobs if job.obstacle
    )
    return notes
