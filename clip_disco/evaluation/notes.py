"""What a reader must know about a run to read its figures rightly."""

from collections.abc import Sequence

from clip_disco.defences.guarded import Guarded
from clip_disco.evaluation.jobs import Job
from clip_disco.evaluation.plan import Plan
from clip_disco.evaluation.selection import Selection

PROTOCOLS = {
    "strict": "The protocol is strict: one lucky wrong answer does not end an attack.",
    "paper": "The protocol is the paper's: an attack stops at the first wrong answer, which flatters a random defence.",
}


def run_notes(plan: Plan, chosen: Selection, wanted: int, jobs: Sequence[Job]) -> list[str]:
    aim = "untargeted" if plan.target is None else f"targeted ({plan.target}), and any other answer counts as robust"
    count, scanned = len(chosen.positions), len(next(iter(chosen.clean_scores.values())))
    shown = {"scores": "all scores", "label": "only the label"}.get(plan.answer, f"the {plan.answer} scores")
    notes = [
        f"Robust accuracy is over {count} {plan.data.split} images that every defence always classifies correctly; "
        f"{chosen.dropped} others were dropped. Clean accuracy is over the {scanned} images scanned.",
        f"Attacks are {aim}. An answer shows {shown}{', and queries have 8 bits' * plan.quantize}.",
        PROTOCOLS[plan.protocol],
    ]
    if chosen.unreadable:
        notes.append(f"{len(chosen.unreadable)} unreadable images were left out. {' '.join(chosen.unreadable[:5])}")
    if count < wanted:
        notes.append(f"The plan asks for {wanted} images, but the data has only {count} reliable ones.")
    if plan.trials > 1:
        notes.append(f"Figures are means of {plan.trials} trials; ± is the standard deviation between trials.")
    notes += dict.fromkeys(
        f"n/a: {job.settings.attack.title()} on {job.row}, as {job.skip_reason}." for job in jobs if job.skip_reason
    )
    guarded = [job for job in jobs if isinstance(job.defence, Guarded) and not job.skip_reason]
    if guarded:
        notes.append(
            "Behind a guard, refused queries are charged, and the result is scored with an empty memory. An image is "
            "also lost if a wrong answer within the radius can be replayed."
        )
    aware = {(job.row, job.settings.attack.norm) for job in guarded if job.settings.attack.knows_guard}
    notes += dict.fromkeys(
        f"No {job.settings.attack.norm} attack on {job.row} knew its guard, so those figures may be far too high."
        for job in guarded
        if (job.row, job.settings.attack.norm) not in aware
    )
    if plan.takes_shortcuts:
        notes.append(
            "Later attacks spared the images that were lost already, and any that a pilot showed to be out of "
            "reach. shortcuts=false runs every attack on every image."
        )
    if plan.attacks or plan.strategies:
        notes.append(
            "Only the attacks that the plan names were run, so read these figures as upper bounds. "
            "Without `attacks` and `strategies`, the standard suite adapts to each defence."
        )
    return notes
