"""List the runs that a plan asks for, or those of the standard suite."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from clip_disco.config.attack import KINDS, AttackName, AttackOptions, AttackSettings, Norm, effective_strategy
from clip_disco.config.plan import Plan
from clip_disco.config.reading import validate
from clip_disco.defences.base import Defence
from clip_disco.evaluation.harness import why_not

SUITE_FOR_SCORES: dict[Norm, AttackName] = {"linf": "square-linf", "l2": "square-l2", "l0": "sparse-rs"}
SUITE_FOR_LABELS: dict[Norm, AttackName] = {"linf": "rays", "l2": "hopskipjump", "l0": "spaevo"}
SUITE_TRANSFERS: dict[Norm, list[AttackName]] = {
    "linf": ["transfer", "transfer-momentum"],
    "l2": ["transfer-l2"],
    "l0": [],
}
SUITE_STRATEGIES = ["plain", "remeasure+large-steps", "denoise+large-steps"]
FROM_TRANSFER = "transfer-start+remeasure+large-steps"


@dataclass(frozen=True)
class Job:
    defence: str
    settings: AttackSettings
    obstacle: str | None  # why it does not apply


def list_jobs(plan: Plan, defences: Mapping[str, Defence], has_surrogate: bool) -> list[Job]:
    """A strategy loses the parts that would do nothing, and runs that are then alike are listed once."""
    options = plan.model_dump(include=set(AttackOptions.model_fields))
    jobs = []
    for name, defence in defences.items():
        sees_scores = defence.gives_scores and plan.answer != "label"
        strategies = plan.strategies or (
            ["plain"] if plan.attacks else _suite_strategies(name, sees_scores, has_surrogate)
        )
        runs = dict.fromkeys(
            (attack, effective_strategy(strategy, attack, defence.is_random))
            for attack, strategy in product(plan.attacks or _suite_attacks(plan, sees_scores), strategies)
        )
        for attack, strategy in runs:
            radii = plan.radii[KINDS[attack].norm]
            for group in [radii] if KINDS[attack].sees == "labels" else [[radius] for radius in radii]:
                settings = validate(
                    AttackSettings, options | {"attack": attack, "strategy": strategy, "epsilon": group}
                )
                jobs.append(Job(name, settings, why_not(settings, defence, has_surrogate)))
    return jobs


def _suite_attacks(plan: Plan, sees_scores: bool) -> list[AttackName]:
    querying = SUITE_FOR_SCORES if sees_scores else SUITE_FOR_LABELS
    return [attack for norm in plan.radii for attack in (querying[norm], *SUITE_TRANSFERS[norm])]


def _suite_strategies(defence: str, sees_scores: bool, has_surrogate: bool) -> list[str]:
    if not sees_scores:
        return ["plain", "large-steps", "eot"]
    if defence in ("single", "ensemble"):  # they stand for comparison, and fall to the plain attack
        return ["plain"]
    return [*SUITE_STRATEGIES, *["reverse"] * defence.startswith("aaa"), *[FROM_TRANSFER] * has_surrogate]
