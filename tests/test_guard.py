"""The guard from Python: what it refuses, what it remembers, and what is stored for it."""

import json
import shutil
import time

import pytest
import safetensors.torch
import timm
import torch
from guarded_sets import near, pictures, with_guard
from helpers import ROOT, refusal
from safetensors import safe_open
from torchvision.utils import save_image
from toy_models import zeros

import clip_disco
from clip_disco import DiscoError, Guard
from clip_disco.cli import main
from clip_disco.guard.blacklight import Blacklight
from clip_disco.guard.confidence import fit_temperature, label_changes
from clip_disco.guard.stored import read_fitted
from clip_disco.store import GUARD

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture(scope="module")
def cnn(tmp_path_factory, cnn_set):
    return clip_disco.load(with_guard(cnn_set, tmp_path_factory.mktemp("cnn")))


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, gated_set):
    return clip_disco.load(with_guard(gated_set, tmp_path_factory.mktemp("adapters")), seed=0)


@pytest.mark.parametrize(("kind", "stages"), [("cnn", 0), ("adapters", 3)])
def test_it_answers_honest_images_and_only_a_few_about_one(request, kind, stages):
    model = request.getfixturevalue(kind)
    guard, honest = Guard(model), pictures(301, model.preprocess.size[0])
    assert guard.likeness.features.stages == stages and not any(guard(honest[1:]).refused)
    probes = near(honest[0], 100, radius=0.01)
    assert guard(probes[:80]).refused == [False] * 5 + [True] * 75  # within one batch, which takes two passes
    assert all(guard(probes[80:]).refused) and len(guard.memory) == 400
    assert Guard(model, limit=2)(probes[:4]).refused == [False, False, True, True]


def test_a_guard_that_was_fitted_in_fp32_works_in_bf16(adapters):
    guard, honest = Guard(clip_disco.load(adapters.folder, precision="bf16")), pictures(40, 32)
    assert guard(torch.cat([honest, near(honest[0], 5, 0.01)])).refused == [False] * 44 + [True]


@pytest.mark.parametrize("router", [{"policy": "subset", "size": 4}, {"policy": "subset", "size": 2}, {}])
def test_a_guarded_answer_is_one_that_the_model_gives(adapters, router):
    model, images = clip_disco.load(adapters.folder, router=router, seed=0), pictures(1, 32).repeat(400, 1, 1, 1)
    guarded = torch.stack(Guard(model, limit=400)(near(images[0], 400, 1e-5)).logits)
    plain = model(images)
    assert (guarded.mean(0) - plain.mean(0)).abs().le(0.3 * plain.std(0) + 1e-2).all()
    torch.testing.assert_close(guarded.std(0), plain.std(0), rtol=0.25, atol=1e-2)


def test_only_the_very_same_pixels_are_answered_from_memory_and_they_cost_nothing(adapters):
    guard, probes = Guard(adapters), near(pictures(1, 32)[0], 6, 1e-4)
    first = guard(probes[[0] * 20])
    assert first.replayed == [False] + [True] * 19 and len(guard.memory) == 1
    later = guard(probes[[1, 2, 3, 4, 5, 0]])
    assert later.refused == [False] * 4 + [True, False] and later.replayed == [False] * 5 + [True]
    assert all(torch.equal(logits, later.logits[5]) for logits in first.logits)
    assert len({tuple(logits.tolist()) for logits in (*later.logits[:4], first.logits[0])}) == 5


def test_a_scope_keeps_one_caller_from_locking_out_another(cnn):
    probes = near(pictures(1)[0], 7)
    for scope, is_shared in (("all", True), ("key", False)):
        guard = Guard(cnn, scope=scope)
        assert guard(probes[:6], "mallory").refused[-1]
        answers = guard(probes[[6, 0]], "alice")
        assert (answers.refused[0], answers.replayed[1]) == (is_shared, is_shared)


def test_the_memory_is_bounded_expires_and_survives_a_restart(cnn, tmp_path, monkeypatch):
    def restarted():
        return Guard(cnn, file=tmp_path / "state" / "memory.sqlite", capacity=30, hours=1)

    probes, now = near(pictures(1)[0], 20), time.time()
    assert not any(restarted()(probes[:5]).refused)
    answers = (guard := restarted())(probes[4:6])
    assert (answers.replayed[0], answers.refused[1]) == (True, True)
    guard(pictures(30, seed=2))
    assert len(guard.memory) == len(restarted().memory) == 30
    assert guard(probes[6:12]).refused == [False] * 5 + [True]
    monkeypatch.setattr(time, "time", lambda: now + 3700)
    assert len(guard.memory) == len(restarted().memory) == 0
    assert guard(probes[[6, 12]])[1:] == ([False, False],) and len(restarted().memory) == 2
    (tmp_path / "other").write_text("not a database" * 20)
    with pytest.raises(DiscoError, match="cannot be reached"):
        Guard(cnn, file=tmp_path / "other")


def test_thresholds_rise_with_the_traffic_but_never_past_the_ceiling(cnn):
    likeness = read_fitted(cnn.folder).likeness
    quiet, busy, flooded = (torch.tensor(likeness.thresholds(0.2, 5, count)) for count in (10, 10**5, 10**30))
    assert (quiet < busy).all() and (quiet.diff() < 0).all() and flooded.eq(likeness.ceiling).all()
    assert likeness.ceiling < 0.9


def test_a_fixed_camera_is_served_once_the_guard_has_seen_its_frames(cnn, tmp_path):
    frames = pictures(1).repeat(700, 1, 1, 1)
    frames[..., 4:10, 4:10] = torch.rand(700, 3, 6, 6)
    assert sum(Guard(cnn)(frames[500:]).refused) > 100
    (tmp_path / "frames").mkdir()
    for number, frame in enumerate(frames[:500]):
        save_image(frame, tmp_path / "frames" / f"{number}.png")
    folder = shutil.copytree(cnn.folder, tmp_path / "set")
    assert main(["guard", str(folder), f"traffic={tmp_path / 'frames'}", f"data.source={tmp_path / 'gone'}"]) == 0
    assert read_fitted(folder).temperature == read_fitted(cnn.folder).temperature != 1
    guard = Guard(clip_disco.load(folder))
    assert not any(guard(frames[500:]).refused) and guard(near(frames[0], 6, 0.002)).refused[-1]


def test_a_protected_network_is_guarded_by_its_own_features(tmp_path, capsys):
    network, images = timm.create_model("test_vit", num_classes=3, img_size=32), pictures(200, 32)
    folder = clip_disco.protect(network, (images, zeros(200)), strength=1e-4, views=None).save(tmp_path / "set")
    with pytest.raises(DiscoError, match="has no guard"):
        Guard(clip_disco.load(folder, model=network))
    with pytest.raises(DiscoError, match="no record of its images"):
        clip_disco.fit_guard(folder, model=network)
    clip_disco.fit_guard(folder, (images, zeros(200)), model=network)
    guard = Guard(clip_disco.load(folder, model=network))
    assert guard.likeness.features.stages and not any(guard(pictures(20, 32, seed=2)).refused)
    assert guard(near(images[0], 6, 1e-3)).refused == [False] * 5 + [True]


def test_a_stale_damaged_or_newer_file_is_named(cnn, tmp_path, capsys):
    folder = shutil.copytree(cnn.folder, tmp_path / "set")
    with safe_open(folder / GUARD, "pt") as file:
        metadata, tensors = file.metadata(), safetensors.torch.load_file(cnn.folder / GUARD)
    for message, contents in (
        ("damaged", b"junk"),
        ("damaged", safetensors.torch.save(tensors)),
        ("damaged", safetensors.torch.save(tensors | {"mean": torch.zeros(3)}, metadata)),
        ("format version 2", safetensors.torch.save(tensors, metadata | {"format_version": "2"})),
    ):
        (folder / GUARD).write_bytes(contents)
        assert message in refusal(capsys, "serve", folder, "port=0")
    shutil.copy(cnn.folder / GUARD, folder)
    manifest = json.loads((folder / "set.json").read_text())
    manifest["recipe"]["router"]["size"] += 1
    (folder / "set.json").write_text(json.dumps(manifest))
    assert "fitted before the set last changed" in refusal(capsys, "serve", folder, "port=0")
    assert main(["guard", str(folder)]) == 0 and read_fitted(folder)
    (folder / GUARD).unlink()
    assert "has no guard" in refusal(capsys, "serve", folder, "port=0", "guard.limit=3")


def test_a_guard_of_format_1_still_opens_and_describes_alike(tmp_path):
    folder = shutil.copytree(FIXTURES / "format_3", tmp_path / "set")
    shutil.copy(FIXTURES / "guard_1" / GUARD, folder)
    likeness, expected = read_fitted(folder).likeness, json.loads((FIXTURES / "guard_1" / "expected.json").read_text())
    values = likeness.describe(torch.linspace(0, 1, len(likeness.mean))[None])
    assert values[0, :4].tolist() == pytest.approx(expected["descriptor"], abs=1e-4)
    assert likeness.thresholds(0.1, 5, 1000) == pytest.approx(expected["thresholds"])


def test_the_temperature_undoes_overconfidence_and_never_claims_certainty():
    logits = 2 * torch.randn(4000, 5)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert fit_temperature(3 * logits, labels) == pytest.approx(3, rel=0.1)
    assert fit_temperature(logits[:10], labels[:10]) == 1
    sure = torch.tensor([[30.0, 0]]).repeat(98, 1)
    assert (sure[0] / fit_temperature(sure, zeros(98))).softmax(0)[0] == pytest.approx(0.99, abs=1e-3)
    assert label_changes(torch.tensor([[0, 1, 2, 2], [0, 1, 1, 2], [0, 1, 2, 2]])).mean == 0.25


def test_blacklight_refuses_small_changes_and_misses_large_ones():
    blacklight, images = Blacklight(), pictures(50, 32)
    assert not any(blacklight.refuses(blacklight.fingerprint(image)) for image in images)
    touched = images[0].clone()
    touched[:, :4, :4] = 0
    assert blacklight.refuses(blacklight.fingerprint(touched))
    assert not blacklight.refuses(blacklight.fingerprint(near(images[0], 1, 0.1)[0]))
