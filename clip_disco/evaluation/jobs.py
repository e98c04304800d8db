"""List the runs that a plan asks for, or those of the standard suite."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from clip_disco.config.attack import KINDS, AttackName, AttackOptions, AttackSettings, Norm, effective_strategy
from clip_disco.config.plan import Plan
from clip_disco.config.reading import validate
from clip_disco.config.recipe import Precision
from clip_disco.defences.base import Defence
from clip_disco.evaluation.harness import why_not

# The standard suite. Each norm's first attack runs plain, and each faces a noisy defence with the strategy beside it.
FOR_SCORES: dict[Norm, dict[AttackName, str]] = {
    "linf": {"square-linf": "denoise+large-steps", "signhunter-linf": "remeasure+large-steps"},
    "l2": {"square-l2": "denoise+large-steps", "signhunter-l2": "remeasure+large-steps"},
    "l0": {"sparse-rs": "denoise+large-steps"},
}
FOR_LABELS: dict[Norm, dict[AttackName, str]] = {
    "linf": {"rays": "large-steps"},
    "l2": {"hopskipjump": "large-steps"},
    "l0": {"spaevo": "eot"},
}
TRANSFERS: dict[Norm, list[AttackName]] = {"linf": ["transfer", "transfer-momentum"], "l2": ["transfer-l2"], "l0": []}


@dataclass(frozen=True)
class Job:
    defence: str
    settings: AttackSettings
    obstacle: str | None  # why it does not apply
    precision: Precision = "fp32"  # of its queries


def list_jobs(plan: Plan, defences: Mapping[str, Defence], has_surrogate: bool, on_gpu: bool) -> list[Job]:
    """A strategy loses the parts that would do nothing, and runs that are then alike are listed once."""
    options = plan.model_dump(include=set(AttackOptions.model_fields))
    jobs = []
    for name, defence in defences.items():
        asked = list(product(plan.attacks, ["plain"])) if plan.attacks else _suite(plan, name, defence, has_surrogate)
        if plan.strategies:
            asked = list(product(dict(asked), plan.strategies))
        runs = dict.fromkeys(
            (attack, effective_strategy(wanted, attack, defence.is_random)) for attack, wanted in asked
        )
        for attack, strategy in runs:
            kind = KINDS[attack]
            radii = plan.radii[kind.norm]
            # A step on a GPU costs its launches, whatever the batch, so all radii share them.
            together = kind.sees == "labels" or (on_gpu and kind.norm != "l0")
            for group in [radii] if together else [[radius] for radius in radii]:
                settings = validate(
                    AttackSettings, options | {"attack": attack, "strategy": strategy, "epsilon": group}
                )
                jobs.append(Job(name, settings, why_not(settings, defence, has_surrogate)))
    return jobs


def _suite(plan: Plan, name: str, defence: Defence, has_surrogate: bool) -> list[tuple[AttackName, str]]:
    runs: list[tuple[AttackName, str]] = []
    for norm in plan.radii:
        querying = (FOR_SCORES if defence.gives_scores and plan.answer != "label" else FOR_LABELS)[norm]
        first = next(iter(querying))
        runs.append((first, "plain"))
        if name.startswith("aaa"):
            runs.append((first, "reverse"))
        runs += [(attack, strategy if defence.is_random else "plain") for attack, strategy in querying.items()]
        # One n/a row is enough to show that transfer was not measured.
        runs += [(attack, "plain") for attack in TRANSFERS[norm][: None if has_surrogate else 1]]
        if has_surrogate and defence.is_random:
            runs.append((first, "transfer-start"))
    return runs
