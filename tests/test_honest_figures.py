"""A report must not flatter: not through blind attacks, a weak surrogate, or figures that belong to something else."""

import json
import os
import shutil
import sys

import pytest
import torch
from helpers import FORMAT_1, attack, cnn_overrides, finetune, refusal
from toy_models import Linear, Plain, brightness, grey, zeros

import clip_disco
from clip_disco import store
from clip_disco.cli import main
from clip_disco.config.study import HeldOutData
from clip_disco.defences.external import ExternalModel
from clip_disco.defences.noise import FeatureNoise, InputNoise
from clip_disco.evaluation import attackers_copy
from clip_disco.evaluation.held_out import held_out_images
from clip_disco.evaluation.surrogates import imitate
from clip_disco.files import sole_writer

LINEAR = Linear((3, 12, 16), slack=0.6)
DATA = grey(*[0.5] * 6, shape=(3, 12, 16)), zeros(6)
BLINDING = {
    "one-hot": lambda images: torch.eye(2)[LINEAR(images).argmax(1)],
    "rounded": lambda images: (100 * LINEAR(images)).softmax(1).round(decimals=2),
    "a forest's": lambda images: torch.stack(
        [torch.eye(2)[(LINEAR(images) + torch.tensor([shift, 0])).argmax(1)] for shift in (-0.02, 0, 0.02)]
    ).mean(0),
    "decoys": lambda images: (
        9 * torch.eye(2)[LINEAR(images).argmax(1)]
        + (1e4 * images.mean((1, 2, 3)))[:, None].sin() * torch.tensor([1, 0])
    ),
}


@pytest.mark.parametrize("shortcuts", [False, True])
@pytest.mark.parametrize("kind", BLINDING)
def test_the_suite_does_not_take_blind_attacks_for_robustness(kind, shortcuts):
    keys = {"epsilons": 2.5 * LINEAR.least("linf"), "images": 6, "shortcuts": shortcuts}
    results = clip_disco.benchmark(model=BLINDING[kind], data=DATA, **keys)
    rows = results.table.set_index("attack").robust_accuracy
    if not shortcuts:  # with them, these attacks are spared the images that others have broken
        assert rows["signhunter-linf"] > 0.5 or rows["square-linf"] > 0.5
    assert results.worst_cases.robust_accuracy.tolist() == [0]
    assert ("barely move" in " ".join(results.data.notes)) == ("rays" in rows) == (kind != "decoys")


def test_a_single_blind_attack_says_that_it_is(caplog):
    clip_disco.evaluate(LINEAR, *DATA, queries=3)
    assert "barely move" not in caplog.text
    clip_disco.evaluate(BLINDING["one-hot"], *DATA, queries=3)
    assert "barely move" in caplog.text
    assert "far too high" in " ".join(
        clip_disco.benchmark(None, "square-linf", DATA, model=BLINDING["one-hot"], queries=3).data.notes
    )


def test_transfer_averages_over_the_noise_that_the_defence_adds():
    def wavy(images):  # its gradient points the wrong way at mid-grey, and noise smooths that out
        ripples = 0.01 * (200 * (images - 0.5)).sin().mean((1, 2, 3))[:, None] * torch.tensor([1, -1])
        return brightness(images - 0.03) + ripples

    noisy, images = InputNoise(ExternalModel(wavy, grey(0.5)), 0.03), grey(*[0.5] * 8)
    options = {"attack": "transfer-momentum", "epsilon": 0.1, "surrogate": wavy, "transfer": {"samples": 8}}
    assert clip_disco.evaluate(noisy, images, zeros(8), **options).robust_accuracy < 0.1
    hidden = clip_disco.evaluate(lambda batch: noisy(batch), images, zeros(8), **options | {"attack": "transfer-copy"})
    assert hidden.robust_accuracy > 0.9


def test_a_surrogate_gets_the_victims_router_and_its_feature_noise_only_where_that_fits(gated_set):
    disco, images = clip_disco.load(gated_set), torch.rand(2, 3, 32, 32)
    assert imitate(disco, "given", disco.ensemble(), images).defended.routing == disco.routing
    rf, other = FeatureNoise(disco.first_particle(), 0.1), Plain(lambda batch: batch.mean((2, 3)))
    assert (
        imitate(rf, "given", disco.ensemble(), images).defended.is_random
        and imitate(rf, "given", other, images).defended is other
    )


def test_the_attackers_copy_has_its_own_seed_and_images_and_is_kept(tmp_path, cnn_set, colours, monkeypatch, capsys):
    trained = []
    monkeypatch.setattr(
        attackers_copy,
        "train_set",
        lambda *given, train=attackers_copy.train_set: trained.append(given) or train(*given),
    )
    plan = ["attacks=[transfer-copy, white-box]", "defences=disco", "epsilons=0.6", "transfer.steps=5"]
    results = attack(cnn_set, tmp_path, *plan)
    attack(cnn_set, tmp_path, *plan, "epsilons=0.5")
    ((recipe, _, splits),), manifest = trained, store.read_manifest(cnn_set)
    assert recipe.seed != manifest.recipe.seed and recipe.model == manifest.recipe.model
    assert set(splits.train.keys()) == set(held_out_images(manifest, HeldOutData(split="validation")).keys())
    assert store.trained_steps(next((tmp_path / "copies").iterdir())) == store.trained_steps(cnn_set)
    copy, white = results["rows"]
    assert copy["robust_accuracy"] < 0.3 and white["robust_accuracy"] < 0.3
    assert [case["image_attacks"] for case in results["worst_cases"]] == [["transfer-copy"] * 4]
    printed = " ".join(capsys.readouterr().out.split())
    assert "own copy of the set leaves" in printed and "who has the weights leaves" in printed
    assert "only images that the set trained on" in refusal(
        capsys, "attack", cnn_set, *plan, f"surrogate.source={colours}", f"output_dir={tmp_path}"
    )


def test_each_set_of_a_run_meets_its_own_copy(tmp_path, clip_set, hardened_set):
    plan = ["attacks=transfer-copy", "transfer.steps=1", "surrogate.epochs=1", "images=2"]
    rows = attack(None, tmp_path, "--model", f"a={clip_set}", "--model", f"b={hardened_set}", *plan)["rows"]
    copies = [store.read_manifest(folder).recipe.passes for folder in (tmp_path / "copies").iterdir()]
    assert sorted(copies) == [0, 2] and [row["defence"] for row in rows if not row["reason"]] == ["a", "b"]


def test_the_suite_says_so_where_it_has_no_images_for_a_copy(tmp_path, clip_set, monkeypatch):
    monkeypatch.setattr("clip_disco.evaluation.planning.attackers_images", lambda *given: None)
    plan = ["attacks=null", "defences=disco", "epsilons=0.01", "queries=4", "images=1", "transfer.steps=1"]
    rows = {row["attack"]: row for row in attack(clip_set, tmp_path, *plan)["rows"]}
    assert "validation images" in rows["transfer-copy"]["reason"] and not rows["transfer"]["reason"]


def test_a_surrogate_whose_weights_file_changed_is_not_taken_from_the_cache(tmp_path, cnn_set, monkeypatch):
    (tmp_path / "signed.py").write_text(
        "def make():\n    sign = float(open('weights.txt').read())\n"
        "    return lambda images: sign * images.mean((2, 3)).flip(1)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    found = []
    for sign in ("-10", "10"):
        (tmp_path / "weights.txt").write_text(sign)
        plan = ["--surrogate", "signed:make", "attacks=transfer", "epsilons=0.6", "defences=disco"]
        found.append(attack(cnn_set, tmp_path / "out", *plan)["rows"][0]["robust_accuracy"])
    assert found[0] > 0.8 and found[1] < 0.2


def test_a_report_says_when_its_set_has_been_trained_again(tmp_path, cnn_set, colours, capsys):
    def reported(folder):
        capsys.readouterr()
        assert main(["report", str(folder)]) == 0
        return capsys.readouterr().out.strip()

    folder = shutil.copytree(cnn_set, tmp_path / "set", ignore=shutil.ignore_patterns("attack"))
    attack(folder, folder / "attack", "defences=disco", "queries=1")
    folder = folder.rename(tmp_path / "moved")
    assert reported(folder).startswith("disco is right on")
    finetune(folder, *cnn_overrides(colours), "train.max_steps=1", "overwrite=true")
    assert reported(folder).startswith("OUT OF DATE") and "OUT OF DATE" in (folder / "attack/results.html").read_text()
    shutil.copy(FORMAT_1 / "results.json", folder / "attack")
    assert "OUT OF DATE" not in reported(folder)
    os.utime(folder / "attack" / "results.json", (0, 0))
    assert reported(folder).startswith("OUT OF DATE")


def test_the_verdict_gives_falls_differences_and_all_images():
    class Noisy(clip_disco.Defence):
        def forward(self, images):
            return self.inner(images) + 0.001 * torch.randn(len(images), 2)

    images = grey(0.49, 0.48, 0.47, 0.1, 0.1, 0.9, 0.1, 0.1, 0.1, 0.1, 0.1)
    results = clip_disco.benchmark(["single", Noisy], "square-linf", (images, zeros(11)), model=brightness, queries=400)
    single, noisy = results.data.worst_cases
    assert (noisy.robust_accuracy, noisy.over_all_images) == pytest.approx((0.7, 7 / 11))
    assert single.tenth_falls_after == min(results.data.rows[0].image_queries) and single.half_falls_after is None
    falls, spent = results.data.rows[1].image_falls, results.data.rows[1].image_queries
    assert (
        all(fall <= queries - 50 for fall, queries in zip(falls[:3], spent, strict=False)) and falls[3:] == [None] * 7
    )
    for words in (
        "noisy is right on 90.9%",
        "leaves 70.0%",
        "63.6%",
        f"after {min(falls[:3])} queries, and fewer than half",
        "+0.0 points",
        "against no defence",
    ):
        assert words in results.verdict


def test_nothing_in_the_output_folder_is_lost(tmp_path, cnn_set, capsys):
    (tmp_path / "results.csv").write_text("my,own")
    (tmp_path / "results.html").write_text("mine too")
    for queries in (1, 2):
        attack(cnn_set, tmp_path, "defences=disco", f"queries={queries}")
    assert sorted(path.read_text() for path in tmp_path.glob("results.yours*")) == ["mine too", "my,own"]
    with sole_writer(tmp_path):
        assert "Another run is writing" in refusal(capsys, "attack", cnn_set, f"output_dir={tmp_path}")
    assert json.loads((tmp_path / "results.json").read_text())["plan"]["queries"] == 2
