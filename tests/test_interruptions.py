"""Nothing is lost to a kill, a full disk, a divergence or a damaged file."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import open_clip
import pytest
import torch
from helpers import (
    RECIPE,
    attack,
    clip_overrides,
    cnn_overrides,
    events,
    finetune,
    refusal,
    weights,
    write_colour_folders,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import clip_disco
from clip_disco import store
from clip_disco.cli import main
from clip_disco.files import sole_writer
from clip_disco.training import step
from clip_disco.training.checkpoint import CHECKPOINT
from clip_disco.training.step import Stepper

# Steps of 7 among 36 images: a resumed run starts in the middle of an epoch.
RUN = [
    "train.batch_size=7",
    "train.max_steps=9",
    "train.epochs=9",
    "data.augment.shift=0.2",
    "train.checkpoint_seconds=0",
]
KILL_AT_RENAME = """
import os, signal, sys
from clip_disco.cli import main
left = int(sys.argv[1])
def on_event(event, arguments):
    global left
    if event == "os.rename" and str(arguments[1]).endswith("checkpoint.safetensors") and not (left := left - 1):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(on_event)
main(sys.argv[2:])
"""


def command(folder, *overrides):
    return ["finetune", str(RECIPE), f"output_dir={folder}", *overrides]


def log_of(folder):
    return [json.loads(line) | {"seconds": 0} for line in (folder / "metrics.jsonl").read_text().splitlines()]


def failing(monkeypatch, owner, name, calls, error):
    """Make the function raise once, at its call number `calls`."""
    original, counter = getattr(owner, name), iter(range(1, 10**6))

    def fails_once(*arguments, **options):
        if next(counter) == calls:
            raise error
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, fails_once)


@pytest.mark.parametrize("family", ["adapters", "hardened", "cnns"])
def test_a_run_cut_off_again_and_again_ends_as_an_unbroken_one(tmp_path, backbone, colours, monkeypatch, family):
    overrides = [*(cnn_overrides(colours) if family == "cnns" else clip_overrides(backbone, colours)), *RUN]
    if family == "hardened":
        overrides += [
            "router={views: {}}",
            "train.hardening.passes=2",
        ]
    unbroken = finetune(tmp_path / "unbroken", *overrides)
    for owner, name, calls in ((Stepper, "__call__", 3), (Stepper, "__call__", 6), (store, "save_set", 1)):
        with monkeypatch.context() as patch:
            failing(patch, owner, name, calls, KeyboardInterrupt)
            assert main(command(tmp_path / "cut", *overrides)) == 130
    resumed = finetune(tmp_path / "cut", *overrides)
    assert store.read_manifest(resumed).weights_sha256 == store.read_manifest(unbroken).weights_sha256
    assert log_of(resumed) == log_of(unbroken) and sorted(os.listdir(resumed)) == sorted(os.listdir(unbroken))  # noqa: PTH208


def test_a_real_kill_in_the_middle_of_a_save_resumes(tmp_path, colours, capsys):
    overrides = [*cnn_overrides(colours), *RUN]
    killed = subprocess.run(
        [sys.executable, "-c", KILL_AT_RENAME, "5", *command(tmp_path / "cut", *overrides)], check=False
    )
    assert killed.returncode == -signal.SIGKILL
    resumed, unbroken = (weights(finetune(tmp_path / name, *overrides)) for name in ("cut", "unbroken"))
    assert "Resuming after step 4 of 9" in capsys.readouterr().err
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)


@pytest.mark.parametrize("renames", [1, 2, 3])
def test_a_set_being_replaced_opens_at_every_moment(tmp_path, cnn_set, monkeypatch, renames):
    folder = shutil.copytree(cnn_set, tmp_path / "set")
    particles, recipe = clip_disco.load(folder).particles, store.read_manifest(folder).recipe
    old = {name: tensor.clone() for name, tensor in particles.own_state().items()}
    for _ in range(2):  # the second save meets what the first one left
        particles.networks[0].classifier.bias += 1
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            failing(patch, Path, "replace", renames, KeyboardInterrupt)
            store.save_set(folder, particles, recipe, "digest")
        torch.testing.assert_close(clip_disco.load(folder).particles.own_state(), old, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("owner", "name", "error", "message"),
    [
        (os, "fsync", OSError(errno.ENOSPC, "No space left on device"), f"{CHECKPOINT}: No space left"),
        (Stepper, "__call__", MemoryError(), "Out of memory. Raise train.accumulation"),
        (Stepper, "__call__", torch.OutOfMemoryError("CUDA out of memory."), "Out of memory"),
    ],
)
def test_a_failure_gets_one_message_and_keeps_the_last_good_state(
    tmp_path, colours, monkeypatch, capsys, owner, name, error, message
):
    overrides = [*cnn_overrides(colours), *RUN]
    failing(monkeypatch, owner, name, 4, error)
    assert message in refusal(capsys, *command(tmp_path, *overrides))
    assert {path.name for path in tmp_path.iterdir()} == {CHECKPOINT, "metrics.jsonl"}
    finetune(tmp_path, *overrides)
    assert "Resuming after step 3" in capsys.readouterr().err


def test_torchs_own_failure_to_allocate_is_recognised(tmp_path, colours, monkeypatch, capsys):
    monkeypatch.setattr(step, "apply_svgd", lambda *arguments: torch.empty(2**58))
    assert "Out of memory" in refusal(capsys, *command(tmp_path, *cnn_overrides(colours)))


def test_a_failed_download_is_named_and_leaves_no_set(tmp_path, colours, monkeypatch, capsys):
    failing(monkeypatch, open_clip, "create_model", 1, ConnectionError("connection reset"))
    assert "ViT-B-32-quickgelu: connection reset" in refusal(capsys, *command(tmp_path, f"data.source={colours}"))
    assert not list(tmp_path.iterdir())


def test_an_unfinished_run_is_not_lost_to_another_recipe_or_trusted_when_damaged(
    tmp_path, colours, monkeypatch, capsys
):
    rerun = command(tmp_path, *cnn_overrides(colours), *RUN)
    failing(monkeypatch, step, "apply_svgd", 3, KeyboardInterrupt)
    assert main(rerun) == 130
    assert "unfinished run with train.lr=0.0007" in refusal(capsys, *rerun, "train.lr=1e-2")
    whole = (tmp_path / CHECKPOINT).read_bytes()
    for damaged in (whole[:-9], whole[:-1] + bytes([whole[-1] ^ 1])):
        (tmp_path / CHECKPOINT).write_bytes(damaged)
        assert "cut short or altered" in refusal(capsys, *rerun)
    assert main([*rerun, "overwrite=true"]) == 0 and len(events(tmp_path, "step")) == 9


def test_rerunning_a_finished_run_changes_nothing_unless_its_data_has(tmp_path, backbone, colours, capsys):
    data = shutil.copytree(colours, tmp_path / "data")
    rerun = command(
        tmp_path / "set",
        *clip_overrides(backbone, data),
        "router.policy=gated",
        "data.validation_images=1",
        "data.test_images=0",
    )
    assert main(rerun) == 0
    before = {path: path.read_bytes() for path in (tmp_path / "set").iterdir()}
    assert main(rerun) == 0 and "already holds this recipe's finished set" in capsys.readouterr().err
    (data / "train" / "red" / "0.png").unlink()
    assert "other images or labels" in refusal(capsys, *rerun)
    assert before == {path: path.read_bytes() for path in (tmp_path / "set").iterdir()}


def test_two_runs_cannot_share_a_folder(tmp_path, colours, capsys):
    with sole_writer(tmp_path):
        assert "Another run is writing" in refusal(capsys, *command(tmp_path, *cnn_overrides(colours)))


def test_unreadable_images_are_named_and_counted_by_every_command(tmp_path, capsys):
    data = write_colour_folders(tmp_path / "data", {"train": 12, "val": 4, "test": 4})
    for path in (data / "train" / "red" / "3.png", *data.glob("val/red/*"), *data.glob("test/red/*")):
        path.write_bytes(b"")
    folder = finetune(tmp_path / "set", *cnn_overrides(data), "train.epochs=8")
    (found,) = events(folder, "unreadable")
    assert (
        found["images"] == 9
        and "9 unreadable images" in capsys.readouterr().err
        and events(folder, "test")[0]["images"] == 8
    )
    results = attack(folder, tmp_path / "out", "images=20")
    assert (
        "4 unreadable images" in " ".join(results["notes"])
        and sorted(results["image_classes"]) == ["blue"] * 4 + ["green"] * 4
    )
    assert main(["inspect", str(folder), "region_steps=2"]) == 0 and "On 8 test images" in capsys.readouterr().out


def test_training_logs_through_a_tracker(tmp_path, colours, capsys):
    finetune(tmp_path, *cnn_overrides(colours), "train.log_with=tensorboard")
    tracked = EventAccumulator(str(tmp_path / "logs" / "clip_disco")).Reload()
    assert [point.value for point in tracked.Scalars("train/loss")] == pytest.approx(
        [entry["loss"] for entry in events(tmp_path, "step")]
    )
    assert tracked.Scalars("validation/accuracy")[0].step == 3
    assert "not an installed tracker" in refusal(capsys, *command(tmp_path, "train.log_with=tensorbored"))
