"""The `clip-disco` command. Settings are checked before torch is imported, so mistakes come back at once."""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from tqdm.contrib.logging import logging_redirect_tqdm

from clip_disco.config.plan import Inspection, Plan
from clip_disco.config.reading import read_settings
from clip_disco.config.recipe import Recipe
from clip_disco.errors import DiscoError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    # argparse leaves over the key=value pairs that follow a flag.
    options, others = parser.parse_known_args(arguments)
    if others and ("overrides" not in options or any(word.startswith("-") for word in others)):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    options.overrides = [*getattr(options, "overrides", ()), *others]
    log = logging.getLogger("clip_disco")
    log.setLevel(logging.INFO)
    log.handlers = [logging.StreamHandler()]
    try:
        with logging_redirect_tqdm([log]):
            options.run(options)
    except (DiscoError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="clip-disco",
        description="Train and attack classifiers that resist query-based black-box attacks.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    finetune = commands.add_parser("finetune", help="train a set of particles from a recipe")
    finetune.add_argument("recipe", metavar="RECIPE.yaml")
    finetune.add_argument("overrides", nargs="*", metavar="key=value", help="see docs/recipes.md")
    finetune.set_defaults(run=_finetune)

    attack = commands.add_parser("attack", help="measure a set and its baselines, or any model, under attack")
    attack.add_argument("overrides", nargs="*", metavar="SET_DIR [PLAN.yaml] key=value", help="see docs/plans.md")
    attack.add_argument("--model", help="a timm name or package.module:factory, beside SET_DIR or in its place")
    attack.add_argument("--surrogate", help="the attacker's own model, named in the same way")
    attack.set_defaults(run=_attack)

    report = commands.add_parser("report", help="print saved results again, and rewrite their CSV and HTML")
    report.add_argument("results", metavar="RESULTS_DIR", type=Path, help="or one of its results files")
    report.set_defaults(run=_report)

    inspect = commands.add_parser("inspect", help="show a set's size, accuracy and diversity")
    inspect.add_argument("set_dir", metavar="SET_DIR", type=Path)
    inspect.add_argument("overrides", nargs="*", metavar="key=value", help="see docs/inspect.md")
    inspect.set_defaults(run=_inspect)
    return parser


def _finetune(options: argparse.Namespace) -> None:
    recipe = read_settings(Recipe, options.recipe, options.overrides)
    _start_torch()
    from clip_disco.training.finetune import finetune

    finetune(recipe)


def _attack(options: argparse.Namespace) -> None:
    overrides = list(options.overrides)
    if not (overrides or options.model):
        raise DiscoError("Name a SET_DIR, or a model with --model")
    names_set = not options.model or (overrides and Path(overrides[0]).expanduser().is_dir())
    set_dir = Path(overrides.pop(0)).expanduser() if names_set else None
    names_file = overrides and ("=" not in overrides[0] or Path(overrides[0]).suffix in (".yaml", ".yml"))
    plan = read_settings(Plan, overrides.pop(0) if names_file else None, overrides)
    _start_torch()
    from clip_disco.evaluation.benchmark import run_plan
    from clip_disco.evaluation.subject import Names

    run_plan(Names(set_dir, options.model, options.surrogate), plan)


def _report(options: argparse.Namespace) -> None:
    from clip_disco.reports.report import report_again

    report_again(options.results.expanduser())


def _inspect(options: argparse.Namespace) -> None:
    settings = read_settings(Inspection, None, options.overrides)
    _start_torch()
    from clip_disco.inspection.command import inspect_set

    inspect_set(options.set_dir.expanduser(), settings)


def _start_torch() -> None:
    from clip_disco.hardware import keep_freed_memory, use_full_fp32

    keep_freed_memory()
    use_full_fp32()
