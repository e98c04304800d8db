"""`finetune`, `tune` and `benchmark` for Python, and the `attack` command, which is `benchmark` with a report."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch
from accelerate import PartialState
from torch import Tensor, nn

from clip_disco.config.reading import as_list, read_settings, read_values
from clip_disco.config.recipe import Recipe
from clip_disco.config.shipped import find_recipe
from clip_disco.defences.base import DEFENCES, Defence
from clip_disco.defences.disco import Disco
from clip_disco.defences.protected import Protected
from clip_disco.errors import DiscoError
from clip_disco.evaluation.benchmark import run_plan
from clip_disco.evaluation.plan import Plan
from clip_disco.evaluation.results import RESULTS, Results
from clip_disco.evaluation.study import UNNAMED, Request
from clip_disco.evaluation.tune import tune_set
from clip_disco.files import sole_writer
from clip_disco.hardware import LONGEST_WAIT, join_processes
from clip_disco.loading import is_saved
from clip_disco.reports.report import Report, present, write_page
from clip_disco.reports.verdict import verdict
from clip_disco.training import finetune as training

if TYPE_CHECKING:
    from clip_disco.reports.notebook import BenchmarkResults


def finetune(recipe: str | Path, **keys: Any) -> Path:
    """Train a set from a recipe's file or shipped name, and return its folder. `keys` change the recipe's."""
    with torch.enable_grad():
        return training.finetune(read_settings(Recipe, find_recipe(str(recipe)), keys=_plain(keys)))


def tune(set_dir: str | Path, **keys: Any) -> float:
    """Choose a saved set's strength again without retraining, and return it. See docs/defence.md."""
    return tune_set(Path(set_dir).expanduser(), read_values(None, keys=_plain(keys)))


def benchmark(
    defences: Any = None,
    attacks: Any = None,
    data: Any = None,
    *,
    model: Any = None,
    surrogate: Any = None,
    validation: tuple[Any, Any] | None = None,
    device: str | torch.device | None = None,
    **keys: Any,
) -> "BenchmarkResults | None":  # noqa: UP037 - unquoted, `inspect.signature` would fail on it
    """Run `attacks` against `defences` on the same images. `keys` are a plan's. See docs/python-api.md.

    Under a launcher, only the main process gets the results.
    """
    from clip_disco.reports.notebook import BenchmarkResults  # pandas and matplotlib are slow to import

    rows, models, classes = _sorted_out(defences)
    if model is None and not models:
        raise DiscoError("benchmark needs something to attack: pass model=, or a defence that holds one")
    if model is None:  # the baselines are then built around the first set
        layers = (layer for found in models.values() if isinstance(found, Defence) for layer in found.modules())
        model = next((layer for layer in layers if isinstance(layer, Disco | Protected)), None)
    if isinstance(model, str | Path) and is_saved(Path(model).expanduser()):
        model = Path(model).expanduser()
    elif model is not None and not isinstance(model, Disco | Protected):
        model, models = None, {UNNAMED: model} | models
    arrays = data if isinstance(data, tuple) else None
    keys |= {} if arrays or data is None else {"data": data if isinstance(data, Mapping) else {"source": data}}
    if isinstance(surrogate, Mapping):
        keys["surrogate"], surrogate = surrogate, None
    keys |= {"attacks": attacks, "defences": rows or None}
    plan = read_settings(Plan, None, keys=_plain(keys))

    temporary = None if plan.output_dir else TemporaryDirectory(prefix="clip_disco_")
    folder = Path(temporary.name if temporary else plan.output_dir or "").expanduser()
    request = Request(model, models, classes, surrogate, arrays, validation)
    results = run_and_save(
        request, plan, Report(folder), device or _device_of([model, *models.values(), *(arrays or ())])
    )
    if results and not temporary:
        write_page(results, folder / RESULTS, verdict(results))
    return BenchmarkResults(results, folder, temporary) if results else None


def attack(request: Request, plan: Plan) -> None:
    """The `attack` command."""
    beside = request.saved if isinstance(request.saved, Path) else Path()
    folder = Path(plan.output_dir).expanduser() if plan.output_dir else beside / "attack"
    if isinstance(request.saved, Path) and not is_saved(request.saved):
        raise DiscoError(f"{request.saved} is not a trained set: it has no set.json")
    report = Report(folder)
    try:
        run_and_save(request, plan, report)
    except KeyboardInterrupt:
        if report.latest:
            present(report.latest, report.path)
        raise
    if report.latest:
        present(report.latest, report.path)
    PartialState().destroy_process_group()


def run_and_save(request: Request, plan: Plan, report: Report, device: Any = None) -> Results | None:
    folder = report.path.parent
    processes = PartialState(cpu=not torch.cuda.is_available(), timeout=LONGEST_WAIT)
    join_processes(processes)
    with sole_writer(folder) if processes.is_main_process else nullcontext():
        return run_plan(request, plan, folder, processes, torch.device(device or processes.device), report)


def _sorted_out(defences: Any) -> tuple[list[str], dict[str, Any], dict[str, type[Defence]]]:
    """The rows in order, those that are models already, and those that are classes to build."""
    if not isinstance(defences, Mapping):
        listed = [] if defences is None else as_list(defences)
        names = [_row_name(defence) for defence in listed]
        if len(set(names)) < len(names):
            raise DiscoError(f"Two defences share a name, in {names}. Pass a dictionary with a name for each.")
        defences = {name: None if isinstance(found, str) else found for name, found in zip(names, listed, strict=True)}
    models, classes = {}, {}
    for row, defence in defences.items():
        if isinstance(defence, str) and defence in DEFENCES.built_in:
            defence = DEFENCES[defence]
        if isinstance(defence, type):
            classes[row] = DEFENCES.checked(defence, row)
        elif defence is not None:
            models[row] = defence
    return list(defences), models, classes


def _row_name(defence: Any) -> str:
    if isinstance(defence, str | Path):
        return str(defence)
    return defence.title() if hasattr(defence, "title") else getattr(defence, "__name__", type(defence).__name__)


def _device_of(things: Sequence[Any]) -> torch.device | None:
    tensors = (next(thing.parameters(), None) if isinstance(thing, nn.Module) else thing for thing in things)
    return next((tensor.device for tensor in tensors if isinstance(tensor, Tensor)), None)


def _plain(value: Any) -> Any:
    """With paths as text, as a settings file would hold them."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return str(value) if isinstance(value, Path) else value
