"""The package as a library: plug-ins, `benchmark`, `finetune`, `score`, targets, the paper's protocol and the cache."""

import ast
import json
import re
import shlex
import shutil
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, attack, refusal
from toy_models import Linear, Spy, brightness, grey, zeros

import clip_disco
from clip_disco import DiscoError, store
from clip_disco.attacks.base import ATTACKS
from clip_disco.attacks.nes import NesLinf
from clip_disco.cli import main
from clip_disco.evaluation import jobs

LAYERS = ["config", "data", "models", "defences", "store", "loading", "guard", "attacks", "training", "evaluation"]
LAYERS += ["reports", "inspection", "exchange", "serving", "paper", "api", "cli"]
PAGE = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
ATTACK, DEFENCE, PROGRAM = re.findall(r"```python\n(.*?)```", PAGE, re.S)
DATA = grey(0.49, 0.46, 0.1, 0.1), zeros(4)


@pytest.fixture
def own_files(tmp_path, monkeypatch, cnn_set):
    shutil.copytree(cnn_set, tmp_path / "runs" / "demo", ignore=shutil.ignore_patterns("attack"))
    (tmp_path / "my_attack.py").write_text(ATTACK)
    (tmp_path / "my_defence.py").write_text(DEFENCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in ("my_attack", "my_defence"):
        sys.modules.pop(name, None)


def test_each_part_knows_only_those_before_it():
    """Top-level modules that are no part are small tools, which know only `config` and one another."""
    for path in (ROOT / "clip_disco").rglob("*.py"):
        own = path.relative_to(ROOT / "clip_disco").parts[0].removesuffix(".py")
        imported = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {
                    match[1] for alias in node.names if (match := re.match(r"clip_disco\.(\w+)", prefix + alias.name))
                }
        allowed = LAYERS if own == "__init__" else LAYERS[: LAYERS.index(own) + 1] if own in LAYERS else ["config"]
        assert own in LAYERS or path.parent.name == "clip_disco"
        assert not imported & set(LAYERS) - set(allowed), path


def test_the_manuals_attack_and_defence_meet_ours_from_python_and_the_command_line(own_files):
    assert len(ATTACK.splitlines()) < 30 and len(DEFENCE.splitlines()) < 30
    exec(PROGRAM, names := {})
    command = shlex.split(re.search(r"```sh\n(.*?)```", PAGE, re.S)[1].replace("\\\n", ""))
    assert main(command[1:]) == 0
    saved = json.loads((own_files / "runs/demo/attack/results.json").read_text())["rows"]
    for rows in (saved, names["results"].data.model_dump()["rows"]):
        assert [(row["defence"], row["attack"], row["queries"]) for row in rows] == [
            (defence, name, 50)
            for defence in ("single", "disco", "random-shift")
            for name in ("evolution-linf", "random-tiles")
        ]
        for row in rows:  # only an image that falls ends its attack early
            images = zip(row["image_queries"], row["image_scores"], strict=True)
            assert {spent for spent, score in images if score > 0} == {50}
        assert rows[-1]["attack_settings"] == {"cells": 8} and rows[-1]["scoring"] == "10 draws"


def test_a_plan_names_installed_plug_ins_and_never_a_module(own_files, capsys):
    for key in ("attacks=my_attack:RandomTiles", "defences=my_defence:RandomShift"):
        assert "is none of" in refusal(capsys, "attack", "runs/demo", key)
    assert "my_attack" not in sys.modules and "my_defence" not in sys.modules
    (info := own_files / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1")
    groups = re.search(r"```toml\n(.*?)```", PAGE, re.S)[1]
    (info / "entry_points.txt").write_text(groups.replace("project.entry-points.", "").replace('"', ""))
    (row,) = attack(
        "runs/demo", own_files / "out", "attacks=random-tiles", "defences=random-shift", "random_tiles.cells=2"
    )["rows"]
    assert (row["defence"], row["attack_settings"]) == ("random-shift", {"cells": 2})
    assert "random_tiles.cels: unknown key" in refusal(
        capsys, "attack", "runs/demo", "attacks=random-tiles", "random_tiles.cels=2"
    )
    assert "subclass of clip_disco.Attack" in refusal(
        capsys, "attack", "runs/demo", "--attack", "my_defence:RandomShift"
    )


def test_benchmark_compares_named_models_on_numpy_arrays():
    def wary(images):  # takes only NumPy arrays
        means = images.astype(np.float64).mean(axis=(1, 2, 3))
        return np.stack([0.6 - means, means - 0.6], axis=1)

    state, data = torch.get_rng_state(), tuple(values.numpy() for values in DATA)
    results = clip_disco.benchmark(
        {"<plain>": brightness, "wary": wary}, ["square-linf", "rays"], data, epsilons=[0.02, 0.08], queries=200
    )
    assert torch.equal(state, torch.get_rng_state())
    assert results.worst_cases.robust_accuracy.tolist() == [0.75, 0.5, 1, 1] and len(results.table) == 8
    assert results.paired("wary", "<plain>").difference.tolist() == [0.25, 0.5]
    assert results.curves.queries.unique().tolist() == [3, 10, 30, 100, 200]
    assert (results.adversarial(1) - DATA[0]).abs().max() == pytest.approx(0.08)
    assert [len(results.plot(against).axes[0].containers) for against in ("radius", "queries")] == [2, 8]
    assert "&lt;plain&gt;" in results._repr_html_() and "<plain>" not in results._repr_html_()
    with pytest.raises(DiscoError, match="The defences are"):
        results.paired("wary", "other")


def test_a_defence_around_disco_is_scored_through_itself(cnn_set):
    class Inverting(clip_disco.Defence):
        def forward(self, images):
            return self.inner(torch.where(torch.rand(len(images), 1, 1, 1) < 0.02, 1 - images, images))

    around_a_function = clip_disco.benchmark(Inverting(brightness), "white-box", DATA, draws=1)
    assert around_a_function.table.robust_accuracy.tolist() == [0.5]
    disco = clip_disco.load(cnn_set)
    table = clip_disco.benchmark(
        {"disco": disco, "inverting": Inverting(disco)}, "square-linf", queries=1, draws=20
    ).table
    assert table.scoring.tolist() == ["exact", "20 draws"] and table.robust_accuracy[1] < table.robust_accuracy[0]


def test_finetune_takes_a_recipes_keys_and_returns_the_folder(tmp_path, colours):
    with torch.no_grad():
        keys = {"train.max_steps": 2, "model": {"particles": 5, "image_size": 16}, "data": {"source": colours}}
        folder = clip_disco.finetune("mnist", output_dir=tmp_path, **keys)
    recipe = store.read_manifest(folder).recipe
    assert (recipe.model.backbone, recipe.model.particles, recipe.train.max_steps, recipe.data.augment.rotate) == (
        "mnist-cnn",
        5,
        2,
        10,
    )
    assert clip_disco.load(folder)(np.zeros((2, 1, 16, 16))).shape == (2, 3)


def test_images_that_were_attacked_elsewhere_are_checked_and_scored():
    images, labels = DATA
    result = clip_disco.score(brightness, images.numpy(), labels.numpy(), (images + 0.03).numpy(), epsilon="8/255")
    assert result.scores.tolist() == [0, 1, 1, 1] and result.clean_accuracy == 1
    with pytest.raises(DiscoError, match="4 images lie outside"):
        clip_disco.score(brightness, images, labels, images + 0.03, epsilon=0.03, norm="l2")


@pytest.mark.parametrize("name", ATTACKS.built_in)
def test_a_targeted_attack_passes_the_nearest_class_on_its_way(name):
    def model(images):  # class 1 is the nearest, and class 2 needs green without red
        red, green, _ = (images - 0.5).mean((2, 3)).unbind(1)
        return 20 * torch.stack([torch.zeros_like(red), red - 0.01, green - red - 0.06], dim=1)

    images, kind = grey(0.5, 0.5, shape=(3, 6, 6)), ATTACKS[name]
    images[1, 1] = 1.0  # of the target class, where a label attack can start
    options = {
        "attack": name,
        "epsilon": {"linf": 0.1, "l2": 1.0, "l0": 12}[kind.norm],
        "surrogate": model,
        "target": 2,
    }
    if not kind.can_target:
        with pytest.raises(DiscoError, match="no targeted form"):
            clip_disco.evaluate(model, images, [0, 2], **options)
        return
    result = clip_disco.evaluate(model, images, [0, 2], pbo={"starts": 2, "steps": 20}, **options)
    assert model(result.adversarial).argmax(1).tolist() == [2, 2] and result.scores.tolist() == [0, 0]


def test_a_plan_targets_a_named_or_a_random_class(tmp_path, cnn_set, capsys):
    plan = ["attacks=[white-box, hopskipjump, rays]", "epsilons={linf: 0.9, l2: 20}", "defences=ensemble", "queries=60"]
    results, model = attack(cnn_set, tmp_path, *plan, "target=red"), clip_disco.load(cnn_set).ensemble()
    assert "red" not in results["image_classes"] and results["images_dropped"] == 0
    assert [row["robust_accuracy"] for row in results["rows"]] == [0, 0, None]
    found = clip_disco.benchmark("ensemble", "white-box", model=cnn_set, target="random", epsilons=0.9, images=8)
    clean = clip_disco.files.read_tensors(found.folder / found.data.clean_file)
    assert (
        torch.equal(model(found.adversarial(0)).argmax(1), clean["targets"])
        and (clean["targets"] != clean["labels"]).all()
    )
    assert "target: should be" in refusal(capsys, "attack", cnn_set, *plan, "target=pink", f"output_dir={tmp_path}")


def test_the_papers_protocol_stops_at_luck_and_starts_small_and_says_so():
    def noisy(images):
        return brightness(images) + 0.01 * torch.randn(len(images), 2)

    def run(**keys):
        data = grey(*[0.46] * 12), zeros(12)
        return clip_disco.benchmark(None, "square-linf", data, model=noisy, epsilons=0.3, queries=300, **keys).data

    strict, paper, lucky = run(), run(protocol="paper"), run(protocol="paper", square={"start_area": 0.8})
    assert lucky.rows[0].mean_queries < 50 < 100 < strict.rows[0].mean_queries
    assert paper.rows[0].robust_accuracy > strict.rows[0].robust_accuracy + 0.1
    assert [found.rows[0].attack_settings["start_area"] for found in (strict, paper, lucky)] == [0.8, 0.05, 0.8]
    assert "flatters" in " ".join(paper.notes) and "is strict" in " ".join(strict.notes)


def test_only_the_runs_that_depend_on_a_change_are_repeated(tmp_path, monkeypatch):
    ran, weight = [], [1.0]
    monkeypatch.setattr(
        jobs,
        "attack_batch",
        lambda setup, *rest, run=jobs.attack_batch: ran.append(setup.settings.attack.title()) or run(setup, *rest),
    )

    def again(attacks=("square-linf", "nes-linf", "transfer"), surrogate=brightness, **keys):
        ran.clear()
        clip_disco.benchmark(
            None,
            attacks,
            DATA,
            model=lambda images: weight[0] * brightness(images),
            surrogate=surrogate,
            output_dir=tmp_path,
            queries=9,
            **keys,
        )
        return ran

    assert len(again()) == 3 and again(eot={"samples": 3}, batch_size=2) == []
    assert again(nes={"pairs": 2}) == ["nes-linf"] and again(["square-linf", NesLinf(pairs=2)]) == []
    assert again(surrogate=Linear((3, 8, 8), 0.1)) == ["transfer"]
    weight[0] = 2.0
    assert len(again()) == 3


def test_every_image_that_a_model_is_sent_is_counted_and_can_be_capped():
    spy = Spy(brightness)
    results = clip_disco.benchmark(["single", "rnd"], "square-linf", DATA, model=spy, queries=20, noise={"rnd": 1e-3})
    sent = sum(map(len, spy.batches))
    assert results.data.requests == {"single": sent} and f"{sent:,} images" in results.verdict
    spy.batches.clear()
    assert clip_disco.evaluate(spy, *DATA, queries=20).requests == sum(map(len, spy.batches))
    spy.batches.clear()
    with pytest.raises(DiscoError, match="max_requests"):
        clip_disco.benchmark(None, "square-linf", DATA, model=spy, **{"model.max_requests": 300})
    assert 290 < sum(map(len, spy.batches)) <= 300
