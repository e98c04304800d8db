"""The `clip-disco` command. Settings are checked before torch is imported, so mistakes come back at once."""

import argparse
import gc
import logging
import os
import re
import shlex
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm.contrib.logging import logging_redirect_tqdm

from clip_disco.config.reading import Settings, as_list, read_settings, read_values, validate
from clip_disco.config.recipe import DataPreview, Recipe
from clip_disco.config.shipped import find_recipe, shipped_recipes
from clip_disco.config.study import Inspection, Tuning
from clip_disco.config.use import Assembly, Exchange, GuardFitting, PredictSettings, Serving
from clip_disco.errors import DiscoError
from clip_disco.registry import import_object
from clip_disco.terminal import PlainFormatter, printable_lines

OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc", re.IGNORECASE)  # as torch words it
SERVE_EXTRA = (
    "fastapi_offline",
    "limits",
    "platformdirs",
    "prometheus_client",
    "python_multipart",
    "redis",
    "structlog",
    "uvicorn",
)
IMPORTS_GC_THRESHOLD = 50_000  # at Python's own threshold, collecting garbage slows the import of torch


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
    log.handlers[0].setFormatter(PlainFormatter())
    try:
        with logging_redirect_tqdm([log]):
            options.run(options)
    except BrokenPipeError:  # as in `clip-disco predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (DiscoError, OSError) as error:
        print(printable_lines(f"error: {error}"), file=sys.stderr)
        return 2
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not OUT_OF_MEMORY.search(str(error)):
            raise
        print(f"error: Out of memory. {options.memory_advice} What was saved is intact.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="clip-disco",
        description="Train and attack classifiers that resist query-based black-box attacks.",
    )
    parser.set_defaults(memory_advice="Lower batch_size.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    finetune = commands.add_parser("finetune", help="train a set of particles from a recipe")
    finetune.add_argument("recipe", metavar="RECIPE", help=f"a YAML file, or one of {', '.join(shipped_recipes())}")
    finetune.add_argument("overrides", nargs="*", metavar="key=value", help="see docs/recipes.md")
    finetune.set_defaults(run=_finetune, memory_advice="Raise train.accumulation, or lower train.batch_size.")

    tune = commands.add_parser("tune", help="choose a set's strength again, for another cost in accuracy")
    tune.add_argument("set_dir", metavar="SET_DIR", type=Path)
    tune.add_argument("overrides", nargs="*", metavar="key=value", help="see docs/defence.md")
    tune.set_defaults(run=_tune)

    data = commands.add_parser("data", help="show the classes, counts and images that a source is read as")
    data.add_argument("source", metavar="SOURCE")
    data.add_argument("overrides", nargs="*", metavar="key=value", help="see docs/data.md")
    data.set_defaults(run=_data)

    attack = commands.add_parser("attack", help="measure a set and its baselines, or any model, under attack")
    attack.add_argument("overrides", nargs="*", metavar="SET_DIR [PLAN.yaml] key=value", help="see docs/plans.md")
    for flag, text in (
        ("--model", "[ROW=] a timm or transformers name, a URL or package.module:factory; beside SET_DIR or alone"),
        ("--attack", "package.module:Class, a subclass of clip_disco.Attack"),
        ("--defence", "package.module:Class, a subclass of clip_disco.Defence"),
    ):
        attack.add_argument(flag, action="append", default=[], help=f"{text}. It may be repeated.")
    attack.add_argument("--surrogate", help="the attacker's own model, named in the same way")
    attack.set_defaults(run=_attack)

    report = commands.add_parser("report", help="print saved results again, and rewrite their CSV and HTML")
    report.add_argument("results", metavar="RESULTS_DIR", type=Path, help="or one of its results files")
    report.set_defaults(run=_report)

    paper = commands.add_parser("paper", help="run one of the paper's experiments, from training to its table")
    paper.add_argument("name", metavar="NAME", help="table-1 to table-27, figure-2 to figure-7, or worst-case")
    paper.add_argument("overrides", nargs="*", metavar="key=value", help="see docs/paper.md")
    paper.add_argument("--model", help="an outside model to attack as well, as for `attack`")
    paper.set_defaults(run=_paper, memory_advice="Lower plan.batch_size, or raise recipe.train.accumulation.")

    inspect = commands.add_parser("inspect", help="show a set's size, accuracy and diversity")
    inspect.add_argument("set_dir", metavar="SET_DIR", type=Path)
    inspect.add_argument("overrides", nargs="*", metavar="key=value", help="see docs/inspect.md")
    inspect.set_defaults(run=_inspect)

    predict = commands.add_parser("predict", help="classify image files and folders", epilog=_keys(PredictSettings))
    predict.add_argument("set_dir", metavar="SET_DIR")
    predict.add_argument("overrides", nargs="+", metavar="IMAGES... key=value", help="see docs/predict.md")
    predict.set_defaults(run=_predict)

    serve = commands.add_parser("serve", help="answer about images over HTTP", epilog=_keys(Serving))
    serve.add_argument("set_dir", metavar="SET_DIR")
    serve.add_argument("overrides", nargs="*", metavar="key=value", help="see docs/serving.md")
    serve.set_defaults(run=_serve)

    guard = commands.add_parser("guard", help="fit the guard and the confidence of a saved set or protected model")
    guard.add_argument("set_dir", metavar="SET_DIR", type=Path)
    guard.add_argument("overrides", nargs="*", metavar="key=value", help="see docs/guard.md")
    guard.set_defaults(run=_guard, memory_advice="Lower images.")
    for command in (predict, serve, guard):
        command.add_argument("--model", help="package.module:factory, where SET_DIR protects a model of your own")

    export = commands.add_parser("export", help="write each particle as a PEFT adapter", epilog=_keys(Exchange))
    export.add_argument("set_dir", metavar="SET_DIR")
    export.add_argument("out", metavar="OUT", type=Path)
    export.add_argument("overrides", nargs="*", metavar="key=value", help="see docs/export.md")
    export.set_defaults(run=_export)

    assemble = commands.add_parser("assemble", help="make a set from PEFT adapter folders", epilog=_keys(Assembly))
    assemble.add_argument("out", metavar="NEW_SET_DIR", type=Path)
    assemble.add_argument("overrides", nargs="+", metavar="ADAPTER_DIRS... key=value", help="see docs/export.md")
    assemble.set_defaults(run=_assemble)
    return parser


def _keys(kind: type[Settings]) -> str:
    def pairs(key: str, default: Any) -> list[str]:
        if not isinstance(default, Settings):
            return [f"{key}={default}"]
        return [pair for name, value in default for pair in pairs(f"{key}.{name}", value)]

    listed = (pair for key, field in kind.model_fields.items() for pair in pairs(key, field.default))
    return "keys and their defaults: " + ", ".join(listed)


def _paths_and_overrides(words: Sequence[str]) -> tuple[list[Path], list[str]]:
    """A file's name may hold `=` too."""
    overrides = [word for word in words if re.match(r"[a-z_.]+=", word) and not os.path.lexists(word)]
    if not (paths := [Path(word).expanduser() for word in words if word not in overrides]):
        raise DiscoError("Name at least one file or folder")
    return paths, overrides


def _finetune(options: argparse.Namespace) -> None:
    recipe = read_settings(Recipe, find_recipe(options.recipe), options.overrides)
    _start_torch()
    from clip_disco.training.finetune import finetune

    finetune(recipe)


def _tune(options: argparse.Namespace) -> None:
    values = read_values(None, options.overrides)
    validate(Tuning, values)
    _start_torch()
    from clip_disco.evaluation.tune import tune_set

    tune_set(options.set_dir.expanduser(), values)


def _attack(options: argparse.Namespace) -> None:
    overrides = list(options.overrides)
    if not (overrides or options.model):
        raise DiscoError("Name a SET_DIR, or a model with --model")
    names_set = not options.model or (overrides and Path(overrides[0]).expanduser().is_dir())
    set_dir = Path(overrides.pop(0)).expanduser() if names_set else None
    names_file = overrides and ("=" not in overrides[0] or Path(overrides[0]).suffix in (".yaml", ".yml"))
    values = read_values(overrides.pop(0) if names_file else None, overrides)
    _start_torch()
    from clip_disco.api import attack
    from clip_disco.attacks.base import ATTACKS
    from clip_disco.defences.base import DEFENCES
    from clip_disco.evaluation.plan import Plan
    from clip_disco.evaluation.study import Request, model_rows

    if attacks := [ATTACKS.checked(import_object(path), path) for path in options.attack]:
        listed = as_list(values.get("attacks") or [])
        values["attacks"] = [name for name in listed if name not in [kind.title() for kind in attacks]] + attacks
    defences = [DEFENCES.checked(import_object(path), path) for path in options.defence]
    request = Request(set_dir, model_rows(options.model), {kind.title(): kind for kind in defences}, options.surrogate)
    attack(request, validate(Plan, values))


def _data(options: argparse.Namespace) -> None:
    settings = read_settings(DataPreview, None, options.overrides, {"data.source": options.source})
    from clip_disco.inspection.data_command import show_data

    show_data(settings)


def _report(options: argparse.Namespace) -> None:
    from clip_disco.reports.report import report_again

    report_again(options.results.expanduser())


def _paper(options: argparse.Namespace) -> None:
    from clip_disco.paper.steps import Steps

    steps = Steps(options.name, options.overrides, options.model)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise DiscoError("paper runs in one process. dry_run=true prints its commands, which can each use several.")
    for command in steps.commands():
        print("clip-disco", shlex.join(command), flush=True)
        if not steps.options.dry_run:
            step = _parser().parse_args(command)
            step.run(step)
    if not steps.options.dry_run:
        from clip_disco.paper.summary import summarise

        summarise(steps)


def _inspect(options: argparse.Namespace) -> None:
    settings = read_settings(Inspection, None, options.overrides)
    _start_torch()
    from clip_disco.inspection.command import inspect_set

    inspect_set(options.set_dir.expanduser(), settings)


def _predict(options: argparse.Namespace) -> None:
    paths, overrides = _paths_and_overrides(options.overrides)
    settings = read_settings(PredictSettings, None, overrides)
    _start_torch()
    from clip_disco.serving.predict import predict

    predict(options.set_dir, paths, settings, options.model)


def _serve(options: argparse.Namespace) -> None:
    settings = read_settings(Serving, None, options.overrides)
    if not all(map(find_spec, SERVE_EXTRA)):
        raise DiscoError("serve needs its extra. In the clone of clip_disco, run: pip install '.[serve]'")
    _start_torch()
    from clip_disco.serving.server import serve

    serve(options.set_dir, settings, options.model)


def _guard(options: argparse.Namespace) -> None:
    settings = read_settings(GuardFitting, None, options.overrides)
    _start_torch()
    from clip_disco.evaluation.fit_guard import fit_folder

    fit_folder(options.set_dir.expanduser(), settings, options.model)


def _export(options: argparse.Namespace) -> None:
    settings = read_settings(Exchange, None, options.overrides)
    from clip_disco.exchange.export import export_set

    export_set(options.set_dir, options.out.expanduser(), settings)


def _assemble(options: argparse.Namespace) -> None:
    paths, overrides = _paths_and_overrides(options.overrides)
    settings = read_settings(Assembly, None, overrides)
    from clip_disco.exchange.assemble import assemble_set

    assemble_set(options.out.expanduser(), paths, settings)


def _start_torch() -> None:
    gc.set_threshold(IMPORTS_GC_THRESHOLD)
    from clip_disco.hardware import keep_freed_memory

    keep_freed_memory()
