"""The `attack` command: every attack and budget of a plan against every defence, on the same images."""

import logging
from itertools import product
from pathlib import Path

import torch

from clip_disco import store
from clip_disco.config.plan import AttackSettings, Plan
from clip_disco.data.batches import Batches
from clip_disco.defences import baselines
from clip_disco.defences.disco import Disco, load
from clip_disco.errors import DiscoError
from clip_disco.evaluation.harness import run_attack
from clip_disco.evaluation.held_out import held_out_images
from clip_disco.evaluation.report import Report
from clip_disco.evaluation.selection import select_reliable
from clip_disco.evaluation.victims import SetVictim
from clip_disco.hardware import default_device, resolve_precision
from clip_disco.seeds import derive_seed
from clip_disco.terminal import progress_bar

log = logging.getLogger(__name__)


@torch.no_grad()
def run_plan(set_dir: Path, plan: Plan) -> Report:
    manifest = store.read_manifest(set_dir)
    held_out = held_out_images(manifest, plan.data)
    folder = Path(plan.output_dir).expanduser() if plan.output_dir else set_dir / "attack"
    folder.mkdir(parents=True, exist_ok=True)
    device = default_device()
    defences = _load_defences(set_dir, plan, device)
    victims = {
        name: SetVictim(model, plan.draws, derive_seed(plan.seed, "scoring")) for name, model in defences.items()
    }

    chosen = select_reliable(victims, Batches(held_out, manifest.preprocess, device), plan.images)
    count = len(chosen.labels)
    log.info("Attacking %d %s images; %d unreliable ones were dropped", count, plan.data.split, chosen.dropped)
    report = Report(folder, set_dir, plan, chosen)
    fastest = resolve_precision(plan.precision, device)
    shared = plan.model_dump(include={"queries", "draws", "batch_size", "seed", "square"})
    reliable = torch.ones(count, dtype=torch.float64)

    total = len(victims) * len(plan.attacks) * len(plan.epsilons) * count * plan.queries
    with progress_bar("attacking", total, "query") as bar:
        for name, victim in victims.items():
            precision = victim.choose_precision(fastest, chosen.images, chosen.labels)
            for attack, epsilon in product(plan.attacks, plan.epsilons):
                bar.set_description(f"{name}, {attack} {epsilon:.3g}", refresh=False)
                settings = AttackSettings(attack=attack, epsilon=epsilon, **shared)
                victim.restart(derive_seed(plan.seed, "defence"))  # a row does not depend on the rows before it
                result = run_attack(victim, chosen.images, chosen.labels, reliable, settings, bar.update)
                report.add(name, victim.model.router, precision, settings, result)
    return report


def _load_defences(set_dir: Path, plan: Plan, device: torch.device) -> dict[str, Disco]:
    disco = load(set_dir, device=device, router=plan.router, pretrained=plan.pretrained)
    alone = disco.particles
    if plan.baseline:
        alone = load(plan.baseline, device=device, pretrained=plan.pretrained).particles
        if alone.count != 1:
            raise DiscoError(f"baseline: {plan.baseline} has {alone.count} particles; train it with model.particles=1")
        if (alone.classes, alone.preprocess) != (disco.classes, disco.preprocess):
            raise DiscoError(f"baseline: {plan.baseline} has other classes or preprocessing than {set_dir}")
    known = {
        "single": baselines.single(alone),
        "ensemble": baselines.ensemble(disco.particles),
        "disco": disco,
    }
    return {name: known[name] for name in plan.defences}
