"""The `attack` command beyond its basics: defences, the suite, outside models, resuming and several processes."""

import json
import sys

import pytest
import timm
import torch
from helpers import attack, launch_two, refusal
from safetensors.torch import load_file

import clip_disco
from clip_disco import DiscoError
from clip_disco.cli import main
from clip_disco.config.reading import read_settings
from clip_disco.config.study import HeldOutData
from clip_disco.defences.base import DEFENCES
from clip_disco.evaluation import jobs
from clip_disco.evaluation.held_out import outside_images
from clip_disco.evaluation.plan import Plan

FACTORY = """
import torch

def reversed_colours():
    def model(images):
        return SHARPNESS * images.mean((2, 3))
    model.classes = ["red", "green", "blue"]
    return model

def labels():
    return lambda images: images.mean((2, 3)).flip(1).argmax(1)

def dithered():
    def model(images):
        means = images.mean((2, 3)).flip(1)
        return means + (means.amax(1, keepdim=True) < 0.6) * torch.randn_like(means)
    return model

SHARPNESS = 10
"""


@pytest.fixture
def factory(tmp_path, monkeypatch):
    (tmp_path / "own_models.py").write_text(FACTORY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path / "own_models.py"
    sys.modules.pop("own_models", None)


@pytest.fixture
def batches(monkeypatch):
    """The sizes of the batches attacked. The one at `interrupt` is cut off."""

    class Batches(list):
        interrupt = None

    def counted(setup, clean, *arguments, run=jobs.attack_batch):
        if len(sizes) == sizes.interrupt:
            raise KeyboardInterrupt
        sizes.append(len(clean))
        return run(setup, clean, *arguments)

    sizes = Batches()
    monkeypatch.setattr(jobs, "attack_batch", counted)
    return sizes


def runs(results, defence):
    return [(row["attack"], row["strategy"], row["status"]) for row in results["rows"] if row["defence"] == defence]


def test_every_defence_is_calibrated_and_attacked_on_the_same_images(tmp_path, cnn_set, capsys):
    names = list(DEFENCES.built_in)
    plan = [f"defences=[{','.join(names)}]", "attacks=[square-linf, rays]", "epsilons=0.6", "queries=8", "draws=5"]
    results = attack(cnn_set, tmp_path, *plan, "noise={drop: 0.05, votes: 3, images: 6}")
    rows = {row["defence"]: row for row in results["rows"] if row["attack"] == "rays"}
    assert list(rows) == names and len({row["images"] for row in results["rows"]}) == 1
    assert {name for name, row in rows.items() if row["noise"]} == {"rnd", "rf", "rbc", "disco-rnd"}
    assert 0.75 < rows["rf"]["clean_accuracy"] <= 1 and "for an allowed 5.00" in " ".join(results["notes"])
    assert runs(results, "rbc") == [("square-linf", "plain", "measured"), ("rays", "plain", "measured")]
    assert f"rf (noise {rows['rf']['noise']:.3g})" in capsys.readouterr().out
    (row,) = attack(cnn_set, tmp_path, "defences=disco", "answer=label")["rows"]
    assert (row["status"], row["robust_accuracy"]) == ("n/a", None)


def test_noise_is_calibrated_to_discos_drop_or_one_point(tmp_path, cnn_set, gated_set):
    def allowed(set_dir, *overrides):
        notes = attack(set_dir, tmp_path, "defences=rnd", "noise.images=6", "queries=1", *overrides)["notes"]
        return float(next(note for note in notes if note.startswith("rnd")).rpartition(" ")[2].rstrip("."))

    assert allowed(cnn_set) == 1 and allowed(gated_set, "router.spread=500") > 10


def test_the_standard_suite_adapts_transfers_and_headlines_the_worst_case(tmp_path, gated_set, capsys):
    keys = ("attacks=null", "images=null", "minutes=1e-6", "epsilons=0.3", "draws=10", "shortcuts=false")
    results = attack(gated_set, tmp_path, *keys)
    strategies = {strategy for name, strategy, _ in runs(results, "disco") if name == "square-linf"}
    assert {part for strategy in strategies for part in strategy.split("+")} >= {"plain", "denoise", "transfer-start"}
    assert ("transfer", "plain", "measured") in runs(results, "single") and len(results["image_positions"]) == 8
    without, with_one = (case for case in results["worst_cases"] if case["defence"] == "disco")
    assert runs(results, "disco")[0] == ("evolution-linf", "plain", "measured")
    assert {"transfer-copy", "white-box"} <= {name for name, _, _ in runs(results, "disco")}
    own = [row for row in results["rows"] if row["defence"] == "disco" and row["attack"] != "white-box"]
    querying = [row["image_scores"] for row in own if "transfer" not in row["attack"] + row["strategy"]]
    assert without["image_scores"] == list(map(min, *querying, strict=True))
    assert without["opponent"] == "without a surrogate"
    assert with_one["image_scores"] == list(map(min, *(row["image_scores"] for row in own), strict=True))
    printed = capsys.readouterr()
    assert "With a surrogate" in printed.out and "upper bound" not in printed.out
    assert printed.err.index("8 images takes about") < printed.err.index("rf: noise of")


def test_label_only_answers_face_the_label_attacks(tmp_path, cnn_set):
    results = attack(
        cnn_set, tmp_path, "attacks=null", "answer=label", "epsilons={linf: 0.5, l0: [20, 200]}", "defences=disco"
    )
    assert {name for name, _, status in runs(results, "disco") if status != "n/a"} == {
        "evolution-labels",
        "rays",
        "spaevo",
        "transfer-copy",
        "white-box",
    }
    assert {row["surrogate"] for row in results["rows"] if row["queries"]} == {None}


def test_eot_runs_at_the_same_budget_and_at_m_times_it(tmp_path, cnn_set):
    rows = attack(cnn_set, tmp_path, "strategies=[eot, eot-long]", "eot.samples=4", "defences=[single, disco]")["rows"]
    found = [(row["defence"], row["strategy"], row["queries"], row["mean_queries"]) for row in rows]
    assert found == [("single", "plain", 20, 20), ("disco", "eot", 20, 20), ("disco", "eot-long", 80, 80)]


def test_trials_give_a_mean_and_a_spread_and_the_saved_images_score_as_reported(tmp_path, clip_set):
    results = attack(clip_set, tmp_path, "trials=3", "defences=disco", "epsilons=0.5", "images=12", "queries=6")
    (row,), model = results["rows"], clip_disco.load(clip_set)
    trials, clean = torch.tensor(row["trial_scores"]), load_file(tmp_path / results["clean_file"])
    assert row["robust_accuracy"] == pytest.approx(float(trials.mean())) and row["spread"] == pytest.approx(
        float(trials.mean(1).std())
    )
    assert row["spread"] > 0
    for name, scores in zip(row["files"], trials, strict=True):
        images = load_file(tmp_path / name)["adversarial"]
        assert (images - clean["images"]).abs().max() == pytest.approx(0.5)
        assert model.router.expected_accuracy(model.particle_logits(images), clean["labels"]).tolist() == pytest.approx(
            scores.tolist()
        )


def test_an_interrupted_run_resumes_and_ends_as_an_unbroken_one(tmp_path, clip_set, batches, capsys):
    plan = [
        "attacks=[sparse-rs, rays]",  # on any device, these make three runs
        "epsilons={l0: [3, 6], linf: [0.3, 0.6]}",
        "defences=disco",
        "batch_size=2",
        "images=5",
        "queries=30",
    ]
    unbroken = attack(clip_set, tmp_path / "whole", *plan)
    assert batches == [2, 2, 1] * 3
    for done in (4, 3):
        batches.clear()
        batches.interrupt = done
        assert main(["attack", str(clip_set), f"output_dir={tmp_path / 'cut'}", *plan]) == 130
    assert main(["report", str(tmp_path / "cut")]) == 0 and "unfinished" in capsys.readouterr().out
    batches.clear()
    assert attack(clip_set, tmp_path / "cut", *plan)["rows"] == unbroken["rows"] and batches == [2, 1]
    assert not (tmp_path / "cut" / "results.1.json").exists() and not list((tmp_path / "cut" / "work").glob("*/"))
    attack(clip_set, tmp_path / "cut", *plan, "router.size=1", "epsilons=0.3", "attacks=rays", "batch_size=5")
    assert batches == [2, 1, 5]


def test_two_processes_share_the_images(tmp_path, clip_set):
    plan = [
        "attacks=[square-linf]",
        "epsilons=0.5",
        "defences=[disco, rnd]",
        "noise.images=3",
        "queries=30",
        "images=5",
    ]
    assert launch_two("attack_eval.py", clip_set, f"output_dir={tmp_path}", *plan).count("Saved in") == 1
    shared, alone = (
        json.loads((tmp_path / "results.json").read_text()),
        attack(clip_set, tmp_path / "one", *plan, "batch_size=3"),
    )
    for first, second in zip(shared["rows"], alone["rows"], strict=True):
        assert first["image_scores"] == pytest.approx(second["image_scores"]) and first["noise"] == second["noise"]


def test_a_factorys_model_is_attacked_alone_or_beside_a_set(tmp_path, factory, colours, cnn_set):
    model = ["--model", "own_models:reversed_colours", "epsilons=[0.01, 1]", "queries=60"]
    alone = attack(None, tmp_path / "out", *model, f"data.source={colours}", "model.image_size=[8, 12]")
    assert [(row["defence"], row["clean_accuracy"], row["robust_accuracy"]) for row in alone["rows"]] == [
        ("single", 1, 1),
        ("single", 1, 0),
    ]
    beside = attack(cnn_set, tmp_path / "out", *model, "defences=disco")
    assert [(row["defence"], row["clean_accuracy"]) for row in beside["rows"][1:3]] == [("disco", 1), ("model", 1)]
    labels = attack(
        cnn_set,
        tmp_path / "out",
        "--model",
        "own_models:labels",
        "model.output=labels",
        "attacks=null",
        "defences=model",
    )
    assert {("evolution-labels", "plain", "measured"), ("rays", "plain", "measured")} < set(runs(labels, "model"))


def test_an_edited_model_is_attacked_afresh(tmp_path, factory, colours, batches):
    plan = ["--model", "own_models:reversed_colours", f"data.source={colours}", "model.image_size=8"]
    for sharpness in (10, 10, 11):
        sys.modules.pop("own_models", None)
        factory.write_text(FACTORY.replace("= 10", f"= {sharpness}"))
        attack(None, tmp_path / "out", *plan)
    assert batches == [4, 4]


def test_a_timm_model_is_attacked_with_its_own_size_and_classes(tmp_path, colours):
    network = timm.create_model("test_resnet", num_classes=4)
    network.get_classifier().bias.data = torch.tensor([0.0, 0, 0, 50])
    timm.models.save_for_hf(
        network, tmp_path / "net", {"label_names": ["pink", "green", "blue", "red"]}, safe_serialization=True
    )
    results = attack(
        None,
        tmp_path,
        "--model",
        f"local-dir:{tmp_path / 'net'}",
        f"data.source={colours}",
        "queries=2",
        "defences=[single, rf]",
        "noise.rf=0.1",
    )
    images, classes = outside_images(HeldOutData(source=str(colours)), None)
    red = (images.labels == classes.index("red")).mean()
    assert set(results["image_classes"]) == {"red"} and results["rows"][0]["clean_accuracy"] == pytest.approx(red)
    assert load_file(tmp_path / results["clean_file"])["images"].shape == (4, 3, 160, 160)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "own_models:missing"], "Cannot find own_models:missing"),
        (["--model", "own_models:SHARPNESS"], "should be a function"),
        (["--model", "own_models:labels", "model.image_size=8"], "set output=labels"),
        (["--model", "own_models:reversed_colours"], "model.image_size: must be set"),
        (["--model", "own_models:reversed_colours", "model.image_size=8", "defences=disco"], "disco needs a SET_DIR"),
        (["--model", "own_models:dithered", "model.image_size=8", "epsilons=0.3"], "model.is_random=true"),
        (["--model", "no_such_network"], "timm cannot load it"),
    ],
)
def test_mistakes_about_an_outside_model_are_named(factory, colours, capsys, arguments, message):
    assert message in refusal(capsys, "attack", *arguments, f"data.source={colours}", "attacks=square-linf")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: os:getpid", "model: should be a section"),
        ("attacks: [square-l2]", "need l2 radii"),
        ("attacks: [square-linf, spaevo]\nepsilons: [0.1]", "need l0 radii"),
        ("epsilons: {l1: 3}", "epsilons"),
        ("epsilons: {l0: 0.5}", "whole number"),
        ("answer: top-0", "answer: should be"),
        ("strategies: [denoize]", "strategies.0: should be plain"),
        ("strategies: [eot+denoise, denoise+eot]", "listed twice"),
    ],
)
def test_mistakes_in_a_plan_are_named(tmp_path, text, message):
    (tmp_path / "plan.yaml").write_text(text)
    with pytest.raises(DiscoError, match=message):
        read_settings(Plan, tmp_path / "plan.yaml")


def test_a_plan_cannot_name_a_factory_as_its_surrogate(tmp_path, factory, cnn_set, capsys):
    assert "not a trained set" in refusal(capsys, "attack", cnn_set, "surrogate=own_models:labels")
    assert "own_models" not in sys.modules
    results = attack(
        cnn_set, tmp_path / "out", "--surrogate", "own_models:reversed_colours", "attacks=transfer", "epsilons=0.6"
    )
    assert max(row["robust_accuracy"] for row in results["rows"]) < 0.2
