import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, attack, cnn_overrides, events, finetune, refusal, weights, write_colour_folders
from PIL import Image
from scipy.spatial.distance import jensenshannon

import clip_disco
from clip_disco import store
from clip_disco.cli import main
from clip_disco.config.study import HeldOutData
from clip_disco.evaluation.held_out import held_out_images
from clip_disco.inspection.regions import decision_regions


def inspect(set_dir, folder, *overrides):
    assert main(["inspect", str(set_dir), f"output_dir={folder}", *overrides]) == 0
    return json.loads((folder / "inspection.json").read_text())


@pytest.fixture
def unsplit(tmp_path):
    """A set trained on class folders with no splits, and those folders."""
    data = write_colour_folders(tmp_path / "data", {"": 16})
    return finetune(tmp_path / "set", *cnn_overrides(data), "train.epochs=12", "data.test_share=0.25"), data


def test_the_attack_script_follows_a_plan_file(tmp_path, clip_set):
    (tmp_path / "plan.yaml").write_text("attacks: [square-linf]\nepsilons: [1/255, 1]\nqueries: 9")
    command = [ROOT / "scripts" / "attack_eval.py", clip_set, "plan.yaml", "queries=150", "images=5", "output_dir=out"]
    printed = subprocess.run(
        [sys.executable, *command], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    rows = json.loads((tmp_path / "out" / "results.json").read_text())["rows"]
    assert [(row["defence"], row["epsilon"]) for row in rows] == [
        (defence, epsilon) for defence in ("single", "ensemble", "disco") for epsilon in (1 / 255, 1)
    ]
    assert {(row["attack"], row["strategy"], row["images"], row["queries"]) for row in rows} == {
        ("square-linf", "plain", 5, 150)
    }
    assert all(row["robust_accuracy"] == 1 and row["mean_queries"] == 150 for row in rows[::2])
    assert all(row["robust_accuracy"] < 0.5 for row in rows[1::2])
    assert "100.00% (47.8 to 100.0)" in printed and "particle 0" in printed


def test_a_row_depends_on_the_seed_alone_and_earlier_results_are_kept(tmp_path, clip_set):
    first = attack(clip_set, tmp_path, "epsilons=[0.3, 0.6]", "queries=150")
    alone = attack(clip_set, tmp_path, "epsilons=0.6", "defences=disco", "queries=150")
    assert alone["rows"] == first["rows"][-1:]
    assert json.loads((tmp_path / "results.1.json").read_text()) == first


def test_other_data_maps_by_class_name_and_unreliable_images_are_counted(tmp_path, cnn_set, colours, capsys):
    shutil.copytree(colours / "val" / "red", tmp_path / "data" / "red")
    shutil.copy(colours / "val" / "blue" / "0.png", tmp_path / "data" / "red" / "mislabelled.png")
    other = [f"data.source={tmp_path / 'data'}", "data.split=all"]
    results = attack(cnn_set, tmp_path / "out", *other, "images=20")
    assert results["images_dropped"] == 1 and "only 8 reliable" in capsys.readouterr().out
    assert {(row["images"], row["clean_accuracy"]) for row in results["rows"]} == {(8, 8 / 9)}
    (tmp_path / "data" / "red").rename(tmp_path / "data" / "pink")
    assert "pink" in refusal(capsys, "attack", cnn_set, *other)


def test_moved_data_is_asked_for_and_gives_the_same_test_images(tmp_path, unsplit, capsys):
    folder, data = unsplit
    before = attack(folder, tmp_path / "out")
    data = data.rename(tmp_path / "moved")
    assert "data.source=" in refusal(capsys, "attack", folder)
    assert attack(folder, tmp_path / "out", f"data.source={data}")["rows"] == before["rows"]


def test_training_images_are_never_attacked_as_test_images(unsplit, capsys):
    folder, _ = unsplit
    manifest = store.read_manifest(folder)
    validation, test, everything = (
        set(held_out_images(manifest, HeldOutData(split=split)).paths()) for split in ("validation", "test", "all")
    )
    assert everything == validation | test and len(test) == events(folder, "test")[0]["images"]
    for path in everything:
        Path(path).unlink()
    assert "own training images" in refusal(capsys, "attack", folder, "data.split=all")
    assert "has no test images" in refusal(capsys, "attack", folder)


def test_a_baseline_set_stands_in_for_particle_0(tmp_path, cnn_set, colours, capsys):
    baseline = finetune(tmp_path / "one", *cnn_overrides(colours), "model.particles=1", "train.epochs=8", "seed=3")
    plan = ["defences=single", "epsilons=0.7", "queries=200", "images=12"]
    named, itself, unnamed = (
        attack(folder, tmp_path / "out", *plan, *more)["rows"][0] | {"files": []}
        for folder, *more in ((cnn_set, f"baseline={baseline}"), (baseline,), (cnn_set,))
    )
    assert named == itself != unnamed
    assert "model.particles=1" in refusal(capsys, "attack", cnn_set, f"baseline={cnn_set}", f"output_dir={tmp_path}")


def test_inspect_prints_the_overhead_against_checkpoint_and_tower(tmp_path, clip_set, capsys):
    found = inspect(clip_set, tmp_path)
    size, printed = found["size"], capsys.readouterr().out
    assert size["particle_parameters"] == 4 * 2 * 2 * 4 * (32 + 128)
    tower = sum(weight.numel() for weight in clip_disco.load(clip_set).particles.tower.parameters())
    assert f"+{size['particle_parameters'] / tower:.2%}" in printed and "checkpoint" in printed
    assert found["accuracy"]["mean"] == events(clip_set, "test")[0]["accuracy"]
    assert all(Image.open(tmp_path / f"{name}.png").width > 500 for name in ("confusion", "diversity", "regions"))


def test_inspect_agrees_with_the_particles_logits(tmp_path, colours):
    data = shutil.copytree(colours, tmp_path / "data")
    for split in ("train", "val"):  # as markup or as a formula, this name would raise
        (data / split / "red").rename(data / split / r"red [bold] $\nope$")
    folder = finetune(tmp_path / "set", *cnn_overrides(data), "train.max_steps=2")
    found, model = inspect(folder, tmp_path / "out", "region_steps=4"), clip_disco.load(folder)
    test = held_out_images(store.read_manifest(folder), HeldOutData())
    logits = model.particle_logits(test.read(np.arange(len(test)), model.preprocess) / 255)
    each = (logits.argmax(-1).numpy() == test.labels).mean(1)
    assert [row["mean"] for row in found["particle_accuracy"]] == pytest.approx(each) and each.min() < 1
    subsets = [row["accuracy"]["mean"] for row in found["subset_accuracy"]]
    assert subsets[0] == pytest.approx(each.mean()) and subsets[-1] == found["ensemble_accuracy"]["mean"]
    sizes = np.bincount(test.labels).tolist()
    assert np.average([row["accuracy"] for row in found["class_accuracy"]], weights=sizes) == pytest.approx(subsets[1])
    assert [sum(count for label, _, count in found["confusion"] if label == row) for row in range(3)] == sizes
    chances, together = logits.double().softmax(-1), logits.double().mean(0).softmax(-1)
    assert found["js_pairwise"][1][2] == pytest.approx((jensenshannon(*chances[1:3], axis=1) ** 2).mean(), rel=0.01)
    assert found["js_from_ensemble"][0] == pytest.approx(
        (jensenshannon(chances[0], together, axis=1) ** 2).mean(), rel=0.01
    )
    assert found["size"]["particle_parameters"] == sum(weight.numel() for weight in model.parameters())
    assert found["size"]["bytes"] > sum(tensor.nbytes for tensor in weights(folder).values())


def test_decision_regions_pass_through_their_three_images(cnn_set):
    images = held_out_images(store.read_manifest(cnn_set), HeldOutData())
    regions = decision_regions(clip_disco.load(cnn_set), images, position=2, steps=4)  # at -0.5, 0, 0.5 and 1
    assert regions.labels[0] == images.labels[2] and len(set(regions.labels)) == 3
    for answers in regions.answers.values():
        assert torch.stack([answers[1, 1], answers[1, 3], answers[3, 1]]).tolist() == regions.labels
