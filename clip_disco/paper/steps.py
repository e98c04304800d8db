"""Turn an experiment into `finetune`, `attack` and `inspect` commands, all checked before the first one runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from clip_disco.attacks.base import Attack
from clip_disco.attacks.evolution import Evolution
from clip_disco.config.paper import Experiment, Index, Measure, PaperRecipe, Reproduction, Run
from clip_disco.config.reading import read_settings
from clip_disco.config.recipe import Recipe
from clip_disco.config.shipped import FOLDER, PAPER_PLANS
from clip_disco.config.study import Inspection
from clip_disco.defences.base import DEFENCES
from clip_disco.errors import DiscoError
from clip_disco.evaluation.plan import Plan
from clip_disco.evaluation.study import UNNAMED
from clip_disco.evaluation.suite import SUITE

PASSED_ON = ("recipe.", "plan.", "inspect.")

Command = tuple[str, ...]  # the arguments of `clip-disco`


@dataclass(frozen=True)
class Measurement:
    measure: Measure
    name: PaperRecipe
    recipe: Recipe
    training: list[Command]
    command: Command | None = None
    folder: Path = Path()  # of the command's results
    baseline: Path | None = None
    sizes: Sequence[int] = ()
    protocol: str = "strict"


def read_index() -> Index:
    return read_settings(Index, PAPER_PLANS / "index.yaml")


class Steps:
    def __init__(self, name: str, overrides: Sequence[str], model: str | None = None) -> None:
        self.name, self.model, self.overrides, self.index = name, model, overrides, read_index()
        self.options = read_settings(Reproduction, None, [word for word in overrides if not word.startswith(PASSED_ON)])
        self.root, self.experiment = Path(self.options.output_dir).expanduser(), self._experiment()
        self.measurements = [found for run in self.experiment.runs for found in self._measurements(run)]
        if not self.measurements:
            raise DiscoError(f"objectives: {name} has no run with {self.options.objectives}")

    def commands(self) -> list[Command]:
        listed = [command for found in self.measurements for command in (*found.training, found.command) if command]
        return list(dict.fromkeys(listed))

    def _experiment(self) -> Experiment:
        known = {name: experiment for experiment in self.index.experiments for name in experiment.names}
        if self.name not in known:
            raise DiscoError(f"{self.name} is not an experiment. They are {', '.join(known)}.")
        return known[self.name]

    def _given(self, prefix: str) -> list[str]:
        return [word.removeprefix(prefix) for word in self.overrides if word.startswith(prefix)]

    def _recipes(self, run: Run) -> list[PaperRecipe]:
        """`recipes` picks among the experiment's own. Any other takes the place of those of its first run."""
        own = {recipe for other in self.experiment.runs for recipe in other.recipes}
        stands_in = run.recipes == self.experiment.runs[0].recipes
        return [
            name
            for name in self.options.recipes or run.recipes
            if name in run.recipes or (stands_in and name not in own)
        ]

    def _measurements(self, run: Run) -> Iterator[Measurement]:
        objectives = [name for name in run.objectives if name in (self.options.objectives or run.objectives)]
        sizes = self.options.sizes or run.sizes or []
        for name, objective in product(self._recipes(run), objectives):
            count = [f"model.particles={run.particles}"] if run.particles else []
            recipe, training = self._training(name, f"train.objective={objective}", *count)
            set_dir = Path(recipe.output_dir)
            if max(sizes, default=1) > recipe.model.particles:
                raise DiscoError(
                    f"sizes: {set_dir.name} has no subsets of {max(sizes)}. Name smaller ones in sizes=[...]."
                )
            if run.measure == "robustness":
                for size in sizes or [recipe.router.size]:
                    yield from self._attacks(run, name, recipe, training, size)
            elif run.measure == "accuracy":
                keys = [*self._given("inspect."), f"output_dir={set_dir / 'inspect'}"]
                read_settings(Inspection, None, keys)
                command = ("inspect", str(set_dir), *keys)
                yield Measurement("accuracy", name, recipe, [training], command, set_dir / "inspect", sizes=sizes)
            else:
                baseline, also = self._single(name)
                yield Measurement("cost", name, recipe, [training, also], baseline=baseline)

    def _training(self, name: PaperRecipe, *defining: str, suffix: str = "") -> tuple[Recipe, Command]:
        path, source = FOLDER / "paper" / f"{name}.yaml", self.options.sources.get(name)
        keys = [*([f"data.source={source}"] if source else []), *self._given("recipe."), *defining]
        recipe = read_settings(Recipe, path, keys)
        kind = suffix or f"{recipe.train.objective}_{recipe.model.particles}"
        keys.append(f"output_dir={self.root / 'sets' / f'{name}_{kind}'}")
        return read_settings(Recipe, path, keys), ("finetune", f"paper/{name}", *keys)

    def _single(self, name: PaperRecipe, is_surrogate: bool = False) -> tuple[Path, Command]:
        """Each has a seed of its own, or it would start from the weights of the set's first particle."""
        seed = self._training(name)[0].seed + 1 + is_surrogate
        suffix = "surrogate" if is_surrogate else "single"
        recipe, command = self._training(name, "model.particles=1", f"seed={seed}", suffix=suffix)
        return Path(recipe.output_dir), command

    def _attacks(
        self, run: Run, name: PaperRecipe, recipe: Recipe, training: Command, size: int
    ) -> Iterator[Measurement]:
        """The paper's attacks under its own protocol, and then under ours, with the evolution attacks beside them."""
        path = PAPER_PLANS / f"{run.plan}.yaml"
        own = [f"defences=[{', '.join(run.defences)}]"] if run.defences else []
        keys = [*self.index.plan_keys[name], *run.keys, *own, *self._given("plan.")]
        keys += [f"router.size={size}"]
        plan = read_settings(Plan, path, keys)
        defences, trainings = plan.defences or [], [training]
        if UNNAMED in defences and not self.model:
            raise DiscoError(f"{self.name} compares with an outside model: name it with --model. See docs/paper.md.")
        needs_baseline = any(name != UNNAMED and not DEFENCES[name].needs_set for name in defences)
        for key, is_needed in (("baseline", needs_baseline), ("surrogate", run.surrogate)):
            if is_needed:
                set_dir, command = self._single(name, is_surrogate=key == "surrogate")
                keys.append(f"{key}={set_dir}")
                trainings.append(command)
        is_fixed = "protocol" in plan.model_fields_set or plan.queries == 1  # the clean plan attacks nothing
        for protocol in [plan.protocol] if is_fixed else ["paper", "strict"]:
            folder = self.root / self.name / f"{Path(recipe.output_dir).name}_{size}{'_paper' * (protocol == 'paper')}"
            own = [f"protocol={protocol}", f"output_dir={folder}"]
            if protocol == "strict" and plan.attacks and plan.queries > 1 and not self._given("plan.attacks="):
                own.append(f"attacks=[{', '.join(_with_evolution(plan.attacks))}]")
            own += ["--model", self.model] if self.model else []
            command = ("attack", recipe.output_dir, str(path), *keys, *own)
            yield Measurement("robustness", name, recipe, trainings, command, folder, protocol=protocol)


def _with_evolution(attacks: Sequence[Attack]) -> list[str]:
    """And the evolution attacks that have the same norms and see as much."""
    kinds = {(attack.norm, attack.sees) for attack in attacks}
    added = [kind for kind in SUITE if issubclass(kind, Evolution) and (kind.norm, kind.sees) in kinds]
    return [attack.title() for attack in attacks] + [kind.title() for kind in added]
