import json
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from helpers import (
    RECIPE,
    clip_overrides,
    cnn_overrides,
    events,
    finetune,
    hardened_overrides,
    launch_two,
    refusal,
    weights,
    write_colour_folders,
)
from torch.testing import assert_close

import clip_disco
from clip_disco import hardware, store
from clip_disco.config.reading import read_settings
from clip_disco.config.recipe import AdapterModel, Recipe
from clip_disco.models.backbone import load_backbone, with_preprocessing
from clip_disco.models.tower import Route
from clip_disco.training import measure
from clip_disco.training.schedule import Schedule

# A batch of 7 divides unevenly, and augmentation and the sampled particle must not depend on the process.
UNEVEN = ["train.batch_size=7", "train.max_steps=4", "data.augment.shift=0.2", "train.svgd.sample_loss=sampled"]


@pytest.fixture
def clip_run(backbone, colours):
    return clip_overrides(backbone, colours)


def assert_same_training(first, second):
    losses = [[entry["loss"] for entry in events(folder, "step")] for folder in (first, second)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and len(losses[0]) == 4
    assert_close(weights(first), weights(second), atol=2e-4, rtol=2e-3)


def test_training_learns_and_moves_every_particle_its_own_way(clip_set, cnn_set):
    (clip,), (cnn,) = events(clip_set, "test"), events(cnn_set, "test")
    assert min(clip["particle_accuracy"]) == min(cnn["particle_accuracy"]) == 1
    assert clip["before_training"]["mean"] < 0.7
    for name, tensor in weights(clip_set).items():
        if name.endswith("lora_B"):
            assert tensor.flatten(1).any(1).all() and torch.pdist(tensor.flatten(1).float()).all()


def test_the_backbone_and_a_frozen_head_never_change(tmp_path, clip_run, clip_set, monkeypatch):
    trained = []
    save_set = store.save_set
    monkeypatch.setattr(store, "save_set", lambda *arguments: (trained.append(arguments[1]), save_set(*arguments)))
    finetune(tmp_path, *clip_run, "train.precision=bf16")
    fresh = load_backbone(store.read_manifest(tmp_path).recipe.model).tower
    assert_close(trained[0].tower.state_dict(), fresh.state_dict(), check_device=False, atol=0, rtol=0)
    assert torch.equal(weights(tmp_path)["head.weight"], weights(clip_set)["head.weight"])


def finetune_in_two(folder, *overrides):
    launch_two("finetune.py", RECIPE, f"output_dir={folder}", *overrides)
    return folder


def test_two_processes_harden_like_one_with_the_same_global_batch(tmp_path, backbone, colours):
    clip_run = [*hardened_overrides(backbone, colours), "train.validate_every=4"]
    one = finetune(tmp_path / "one", *clip_run, *UNEVEN)
    two = finetune_in_two(tmp_path / "two", *clip_run, *UNEVEN, "train.accumulation=2")
    assert_same_training(one, two)
    for kind in ("validation", "test"):
        # Each process draws the views and routes of its own images, so only the routed accuracy may differ.
        for key, tolerance in (("images", 0), ("ensemble_accuracy", 0), ("particle_accuracy", 0), ("accuracy", 0.03)):
            assert events(two, kind)[0][key] == pytest.approx(events(one, kind)[0][key], abs=tolerance)


def test_two_processes_train_cnns_with_a_double_backward_pass(tmp_path, colours):
    finetune_in_two(tmp_path, *cnn_overrides(colours), "train.objective=divreg", "train.epochs=8", "data.test_images=1")
    assert events(tmp_path, "validation")[-1]["accuracy"] == 1 and events(tmp_path, "test")[0]["images"] == 1


def test_accumulation_trains_like_one_pass(tmp_path, clip_run):
    whole = finetune(tmp_path / "whole", *clip_run, *UNEVEN)
    assert_same_training(whole, finetune(tmp_path / "split", *clip_run, *UNEVEN, "train.accumulation=3"))


def test_the_seed_alone_decides_the_weights(tmp_path, colours):
    first, again, other = (
        weights(finetune(tmp_path / name, *cnn_overrides(colours), *UNEVEN, f"seed={seed}"))[
            "networks.0.early.0.weight"
        ]
        for name, seed in (("first", 1), ("again", 1), ("other", 2))
    )
    assert torch.equal(first, again) and not torch.allclose(first, other)


@pytest.mark.parametrize("family", ["adapters", "cnns"])
def test_each_objective_learns_something_of_its_own(tmp_path, clip_run, colours, family):
    overrides = [*(clip_run if family == "adapters" else cnn_overrides(colours)), "train.epochs=15"]
    runs = {name: [f"train.objective={name}"] for name in ("svgd+", "svgd", "ensemble", "divdis", "divreg", "adp")}
    runs |= {"no repulsion": ["train.svgd.repulsion=0"], "mixed": ["train.svgd.mix_gradients=true"]}
    checksums = set()
    for name, change in runs.items():
        folder = finetune(tmp_path / name, *overrides, *change)
        assert events(folder, "test")[0]["ensemble_accuracy"] > 0.9, name
        checksums.add(store.read_manifest(folder).weights_sha256)
    assert len(checksums) == len(runs)


def test_an_adapter_that_the_backbone_never_uses_is_named(tmp_path, clip_run, monkeypatch, capsys):
    adapts = Route.adapts
    monkeypatch.setattr(Route, "adapts", lambda self, block, layer: layer != "c_proj" and adapts(self, block, layer))
    assert "never uses adapters.1.c_proj" in refusal(capsys, "finetune", RECIPE, f"output_dir={tmp_path}", *clip_run)


def test_one_particle_is_the_single_model_baseline(tmp_path, colours):
    model = clip_disco.load(finetune(tmp_path, *cnn_overrides(colours), "model.particles=1", "train.objective=divdis"))
    images = torch.rand(2, 3, 16, 16)
    assert torch.equal(model(images), model.particle_logits(images)[0])


def test_a_trainable_head_starts_from_class_means_and_trains(tmp_path, clip_run):
    short, longer = (
        finetune(tmp_path / str(steps), *clip_run, "model.head.trainable=true", f"train.max_steps={steps}")
        for steps in (1, 3)
    )
    assert events(short, "test")[0]["before_training"]["mean"] == 1
    assert not torch.equal(weights(short)["head.weight"], weights(longer)["head.weight"])


def test_the_best_step_on_validation_is_saved(tmp_path, clip_run, monkeypatch):
    score, states = measure.HeldOut.score, []

    def second_is_best(self, *arguments):
        scores = score(self, *arguments)
        if self.role == "validation":
            states.append({name: tensor.clone() for name, tensor in self.particles.own_state().items()})
            scores.routed.fill_(len(states) == 2)
        return scores

    monkeypatch.setattr(measure.HeldOut, "score", second_is_best)
    finetune(tmp_path, *clip_run, "train.epochs=3")
    assert len(states) == 3 and events(tmp_path, "saved")[0]["step"] == 6
    assert_close(weights(tmp_path), states[1], check_device=False, check_dtype=False, atol=1e-6, rtol=1e-3)


def test_classes_too_small_to_hold_out_keep_the_last_weights_and_say_so(tmp_path, capsys):
    data = write_colour_folders(tmp_path / "data", {"": 2})
    folder = finetune(tmp_path / "set", *cnn_overrides(data), "train.epochs=4")
    assert "the last weights will be kept" in capsys.readouterr().err
    assert events(folder, "saved")[0]["step"] == 2 and not events(folder, "validation") + events(folder, "test")
    assert "no test images" in refusal(capsys, "attack", folder)


def test_a_finished_set_survives_a_rerun_and_a_diverged_one(tmp_path, colours, capsys):
    before, log = weights(finetune(tmp_path, *cnn_overrides(colours))), (tmp_path / "metrics.jsonl").read_text()
    rerun = ["finetune", RECIPE, f"output_dir={tmp_path}", *cnn_overrides(colours), "train.lr=1e30"]
    assert "overwrite=true" in refusal(capsys, *rerun)
    assert "diverged" in refusal(capsys, *rerun, "overwrite=true")
    assert_close(weights(tmp_path), before, atol=0, rtol=0)
    assert (tmp_path / "metrics.jsonl").read_text() == log
    finetune(tmp_path, *cnn_overrides(colours), "train.max_steps=1", "overwrite=true")
    assert len(events(tmp_path, "step")) == 1 and (tmp_path / "metrics.1.jsonl").read_text() == log


def schedule(labels, *overrides):
    return Schedule(read_settings(Recipe, RECIPE, overrides), np.array(labels))


def test_each_epoch_sees_every_image_once_in_a_new_order():
    first, second = np.concatenate(
        list(schedule([0] * 10, "train.batch_size=4", "train.epochs=2").positions())
    ).reshape(2, 10)
    assert sorted(first) == sorted(second) == list(range(10)) and first.tolist() != second.tolist()


def test_balancing_draws_each_class_equally_often():
    positions = np.concatenate(list(schedule([0] * 1900 + [1] * 100, "data.balance=true").positions()))
    assert (positions >= 1900).mean() == pytest.approx(0.5, abs=0.04)


def test_the_rate_warms_up_then_falls():
    rate = schedule([0] * 100, "train.batch_size=1", "train.lr=1").learning_rate
    assert [rate(step) for step in (1, 10, 11, 56)] == pytest.approx([0.1, 1, 1, 0.5]) and 0 < rate(100) < 1e-3


@pytest.mark.parametrize(("features", "expected"), [({"avx512_bf16": True}, "bf16"), ({"avx512_f": True}, "fp32")])
def test_auto_precision_follows_the_hardware(monkeypatch, features, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert hardware.resolve_precision("auto", torch.device("cpu")) == expected


def test_a_file_of_weights_gets_the_preprocessing_of_its_tag(backbone, monkeypatch):
    folder = Path(backbone.removeprefix("local-dir:"))
    config = json.loads((folder / "open_clip_config.json").read_text())["model_cfg"]
    tags = {"halves": {"mean": (0.5,) * 3, "std": (0.5,) * 3, "resize_mode": "squash"}}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", config)
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tiny", tags)
    model = AdapterModel(backbone="Tiny", pretrained=str(folder / "open_clip_model.safetensors"))
    loaded = load_backbone(with_preprocessing(model))
    assert (loaded.identity.mean, loaded.preprocess.resize) == ((0.5,) * 3, "squash")
    tags["usual"] = {"interpolation": "bicubic"}
    with pytest.raises(clip_disco.DiscoError, match=r"preprocess_as=halves.*\n.*preprocess_as=usual"):
        with_preprocessing(model)
    chosen = with_preprocessing(model.model_copy(update={"preprocess_as": "usual"}))
    assert load_backbone(chosen).identity.mean == open_clip.OPENAI_DATASET_MEAN
