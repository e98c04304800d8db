import csv
import json

import pytest
from helpers import refusal

from clip_disco.cli import main
from clip_disco.config.paper import Published
from clip_disco.config.reading import read_settings
from clip_disco.config.shipped import PAPER_PLANS
from clip_disco.evaluation.plan import Plan
from clip_disco.paper.steps import Steps, read_index

EXPERIMENTS = [experiment.names[0] for experiment in read_index().experiments]
OUTSIDE = """
def build():
    return lambda images: images.mean((2, 3)).flip(1)
"""


def test_every_table_and_figure_has_an_experiment():
    names = [name for experiment in read_index().experiments for name in experiment.names]
    wanted = [f"table-{number}" for number in range(1, 28)] + [f"figure-{number}" for number in range(2, 8)]
    assert sorted(names) == sorted([*wanted, "worst-case"])


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment_is_valid_at_full_size(name):
    commands = Steps(name, [], "package:factory").commands()
    trained = [command[-1].removeprefix("output_dir=") for command in commands if command[0] == "finetune"]
    assert len(set(trained)) == len(trained) > 0
    assert {command[1] for command in commands if command[0] != "finetune"} <= set(trained)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory, backbone, colours):
    """Runs an experiment. All share one folder, and so their sets."""
    root = tmp_path_factory.mktemp("paper")

    def run(name, *more):
        first = Steps(name, [], "package:factory").measurements[0]
        on_clip = first.name == "imagenet_clip"
        model = (
            f"{{backbone: '{backbone}', particles: 5}}"
            if on_clip
            else "{backbone: mnist-cnn, image_size: 16, particles: 5}"
        )
        keys = [
            f"output_dir={root}",
            f"recipes={first.name}",
            f"sources.{first.name}={colours}",
            f"recipe.model={model}",
        ]
        keys += [
            "recipe.train={epochs: 6, batch_size: 12, lr: 3e-3, precision: fp32}",
            "recipe.router.replacement=false",
        ]
        keys += ["plan.queries=10", "plan.images=1", "plan.draws=2", "plan.curve_points=0", "plan.precision=fp32"]
        keys += ["plan.noise={rnd: 0.01, rf: 0.01, rbc: 0.01, votes: 3}", "plan.pbo={starts: 1, steps: 1}"]
        keys += ["plan.eot.samples=2", "plan.epsilons={linf: [0.05], l2: [0.5], l0: [2]}", "inspect.region_steps=0"]
        assert main(["paper", name, *keys, *more]) == 0
        with (root / name / "table.csv").open(encoding="utf-8-sig") as file:
            return root, list(csv.DictReader(file))

    return run


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment_runs_at_a_tiny_size(tiny, name, tmp_path, monkeypatch):
    (tmp_path / "hardened_elsewhere.py").write_text(OUTSIDE)
    monkeypatch.syspath_prepend(tmp_path)
    objective = read_index().experiments[EXPERIMENTS.index(name)].runs[0].objectives[0]
    outside = ["--model", "hardened_elsewhere:build"] if name == "figure-6" else []
    root, lines = tiny(name, "sizes=3", f"objectives={objective}", "plan.protocol=paper", *outside)
    results = [json.loads(path.read_text()) for path in (root / name).glob("*/results.json")]
    rows = [row for result in results for row in result["rows"]]
    assert {row["status"] for row in rows} <= {"measured"}
    assert sorted(row["robust_accuracy"] for row in rows) == sorted(
        float(line["paper_protocol"]) for line in lines if rows
    )
    assert results or any(line["set"].endswith((f"_{objective}_5", f"_{objective}_10")) for line in lines)


def test_a_table_has_the_papers_figure_and_ours_under_both_protocols_and_a_rerun_resumes(tiny):
    root, lines = tiny("table-1", "plan.epsilons=[4, 0.1]")
    square = {(line["defence"], float(line["radius"])): line for line in lines if line["attack"] == "square-l2"}
    defences = ["single", "rnd", "rf", "disco(svgd+) 5 of 5", "ensemble(ensemble) of 5"]
    assert list(square) == [(defence, radius) for defence in defences for radius in (4, 0.1)] and len(lines) == 20
    assert [square[defence, 4]["paper"] for defence in defences] == ["0.0", "0.4512", "0.6879", "0.7775", "0.0"]
    assert not square["rf", 0.1]["paper"] and float(square["rf", 0.1]["paper_protocol"]) == 1
    strict = json.loads((root / "table-1" / "mnist_svgd+_5_5" / "results.json").read_text())
    assert strict["plan"]["protocol"] == "strict" and "evolution-l2" in strict["plan"]["attacks"]
    for case in strict["worst_cases"]:
        label = next(defence for defence in defences if defence.startswith(case["defence"]))
        assert float(square[label, case["epsilon"]]["strict_worst_case"]) == case["robust_accuracy"]
    assert (root / "table-1" / "mnist_square-l2.svg").read_text().count("ensemble(ensemble) of 5") == 1
    saved = {path: path.stat().st_mtime_ns for path in root.rglob("*.safetensors") if "clean" not in path.name}
    assert tiny("table-1", "plan.epsilons=[4, 0.1]")[1] == lines
    assert {path: path.stat().st_mtime_ns for path in saved} == saved


def test_every_published_figure_belongs_to_a_run_of_its_experiment():
    for name, tables in read_settings(Published, PAPER_PLANS / "published.yaml").tables.items():
        runs = set()
        for found in Steps(name, ["plan.protocol=paper"]).measurements:
            plan = read_settings(Plan, found.command[2], found.command[3:])
            runs |= {(found.name, attack.title(), *plan.radii[attack.norm]) for attack in plan.attacks}
        assert {(table.recipe, table.attack, *table.radii) for table in tables} <= runs, name


def test_another_recipe_stands_in_for_the_papers():
    assert {found.name for found in Steps("table-2", ["recipes=mnist"]).measurements} == {"mnist"}
    assert [found.name for found in Steps("table-1", ["recipes=stl10"]).measurements] == ["stl10"] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["table-28"], "table-28 is not an experiment"),
        (["table-1", "images=5"], "images: unknown key"),
        (["table-1", "plan.imags=5"], "imags: unknown key"),
        (["table-1", "recipe.train.epochs=x"], "train.epochs"),
        (["table-1", "objectives=adp"], "has no run with"),
        (["table-18", "recipe.model.particles=10"], "no subsets of 30"),
        (["figure-6"], "--model"),
    ],
)
def test_mistakes_are_refused_before_anything_trains(tmp_path, capsys, arguments, message):
    assert message in refusal(capsys, "paper", *arguments, f"output_dir={tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()


def test_a_dry_run_prints_the_commands(tmp_path, capsys):
    assert main(["paper", "table-12", "dry_run=true", f"output_dir={tmp_path / 'out'}"]) == 0
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["finetune"] * 3 + ["attack"] * 2
    assert not (tmp_path / "out").exists()
