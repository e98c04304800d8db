"""Which attacks a defence meets: those that a plan names, or those of the standard suite."""

from itertools import product

import torch
from torch import Tensor

from clip_disco.attacks.base import Attack
from clip_disco.attacks.disguise import Disguise, DisguiseFlush, DisguiseL2, DisguiseOptimised
from clip_disco.attacks.evolution import Evolution, EvolutionL2, EvolutionLabels, EvolutionLabelsL2, EvolutionLinf
from clip_disco.attacks.goal import Goal
from clip_disco.attacks.hopskipjump import HopSkipJump
from clip_disco.attacks.norms import Norm
from clip_disco.attacks.rays import RayS
from clip_disco.attacks.rng import Rng
from clip_disco.attacks.score_oracle import fill_hidden
from clip_disco.attacks.settings import AttackOptions, AttackSettings, effective_strategy
from clip_disco.attacks.signhunter import SignHunterL2, SignHunterLinf
from clip_disco.attacks.spaevo import SparseEvo
from clip_disco.attacks.sparse_rs import SparseRs
from clip_disco.attacks.square import SquareL2, SquareLinf
from clip_disco.attacks.transfer import (
    TransferCopy,
    TransferCopyL2,
    TransferL2,
    TransferLinf,
    TransferMomentum,
    WhiteBox,
    WhiteBoxL2,
)
from clip_disco.config.reading import validate
from clip_disco.defences.base import Defence
from clip_disco.defences.guarded import Guarded
from clip_disco.evaluation.plan import Plan
from clip_disco.seeds import seeded

# The standard suite, strongest first. Each attack meets a random defence with the strategies beside it.
AGAINST_NOISE = ("plain", "denoise+large-steps", "transfer-start")
SUITE: dict[type[Attack], tuple[str, ...]] = {
    EvolutionLinf: ("plain", "large-steps", "transfer-start"),
    EvolutionL2: ("plain", "transfer-start"),
    **dict.fromkeys((EvolutionLabels, EvolutionLabelsL2, TransferCopy, TransferCopyL2), ("plain",)),
    **dict.fromkeys((SquareLinf, SquareL2, SparseRs), AGAINST_NOISE),
    **dict.fromkeys((SignHunterLinf, SignHunterL2), ("remeasure+large-steps",)),
    **dict.fromkeys((RayS, HopSkipJump), ("plain", "large-steps")),
    SparseEvo: ("plain", "eot"),
    **dict.fromkeys((TransferLinf, TransferMomentum, TransferL2, WhiteBox, WhiteBoxL2), ("plain",)),
}
# A guarded model meets those who know the guard. Of the other query attacks only evolution: all are soon refused.
AGAINST_GUARD = (Disguise, DisguiseL2, DisguiseFlush, DisguiseOptimised)
PROBED_IMAGES, PROBES, PROBE_SIZE = 4, 8, 0.01
MOST_TIES = 0.1


def runs_for(plan: Plan, defence: Defence, is_coarse: bool, on_gpu: bool) -> list[AttackSettings]:
    """A strategy loses the parts that would do nothing, and runs that are then alike are listed once."""
    asked: list[tuple] = list(product(plan.attacks, ["plain"])) if plan.attacks else []
    for norm in () if plan.attacks else plan.radii:
        asked += _suite(norm, defence, defence.gives_scores and plan.answer != "label", is_coarse)
    if plan.strategies:
        asked = [(attack, strategy) for attack, _ in asked for strategy in plan.strategies]
    options = {key: getattr(plan, key) for key in AttackOptions.model_fields}
    runs = {}
    for attack, wanted in asked:
        radii, strategy = plan.radii[attack.norm], effective_strategy(wanted, attack, defence.is_random)
        # A step on a GPU costs its launches, whatever the batch, so all radii share them.
        together = attack.sees == "labels" or (on_gpu and attack.norm != "l0")
        for group in [radii] if together else [[radius] for radius in radii]:
            settings = validate(AttackSettings, options | {"attack": attack, "strategy": strategy, "epsilon": group})
            runs[repr((settings.attack, strategy, group))] = settings
    return list(runs.values())


def _suite(norm: Norm, defence: Defence, has_scores: bool, is_coarse: bool) -> list[tuple[type[Attack], str]]:
    kinds = [kind for kind in SUITE if kind.norm == norm]
    if isinstance(defence, Guarded):
        kinds = [kind for kind in kinds if issubclass(kind, Evolution) or kind.sees == "nothing"] or kinds
        kinds = [*(kind for kind in AGAINST_GUARD if kind.norm == norm), *kinds]
    on_labels = [kind for kind in kinds if kind.sees == "labels"]
    if has_scores and not is_coarse:
        # Scores that move may still be decoys, so those that we cannot vouch for meet one attack that ignores them.
        kinds = [kind for kind in kinds if kind not in on_labels[defence.scores_may_mislead :]]
    return [
        (kind, strategy)
        for kind in kinds
        if has_scores or kind.sees != "scores"
        for strategy in (
            *(SUITE.get(kind, ["plain"]) if defence.is_random else ["plain"]),
            *defence.adaptive_strategies,
        )
        if strategy not in defence.adaptive_strategies or set(strategy.split("+")) <= kind.strategies
    ]


def has_coarse_scores(defence: Defence, images: Tensor, labels: Tensor) -> bool:
    """Whether slightly different images often get the same margin, as from one-hot, rounded or a forest's scores."""
    if not (defence.gives_scores and defence.scores_may_mislead):
        return False
    images, labels, judge = images[:PROBED_IMAGES], labels[:PROBED_IMAGES], defence.variant(0)
    probes = (images + PROBE_SIZE * Rng(0, images.device).signs(PROBES, *images.shape)).clamp(0, 1)
    with seeded(0):
        margins = torch.stack([Goal(labels).margins(fill_hidden(judge.answers(probe, 1)[0])) for probe in probes])
    return bool((margins.sort(0).values.diff(dim=0) == 0).float().mean() > MOST_TIES)
