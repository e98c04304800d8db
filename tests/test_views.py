"""Views, and that nothing can fix a defended model's draws."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import FORMAT_1, RECIPE, cnn_overrides, finetune
from stored_sets import FIXTURES
from torch.testing import assert_close

import clip_disco
from clip_disco import DiscoError
from clip_disco.config.reading import read_settings
from clip_disco.config.recipe import Recipe
from clip_disco.config.shipped import find_recipe, shipped_recipes
from clip_disco.defences.views import Views
from clip_disco.evaluation.surrogates import imitate

IMAGES = torch.linspace(0, 1, 1536).view(2, 3, 16, 16)


def places(views):
    """Where a dot at row 50 and column 30 of 101 lands, in 400 views."""
    dot = torch.zeros(400, 1, 101, 101)
    dot[..., 50, 30] = 1
    seen, axis = views(dot)[:, 0], torch.arange(101.0)
    return [(seen.sum(other) * axis).sum(1) / seen.sum((1, 2)) for other in (2, 1)]


def test_a_view_shifts_zooms_and_mirrors_as_far_as_it_is_told():
    for moved, start in zip(places(Views(shift=0.05).reseeded(0)), (50, 30), strict=True):
        assert 4.5 < (moved - start).max() < 5.1 and -5.1 < (moved - start).min() < -4.5 and len(moved.unique()) > 390
    rows, columns = places(Views(zoom=0.2).reseeded(0))
    assert (rows - 50).abs().max() < 0.01 and 24.7 < columns.min() < 25.5 and 29.5 < columns.max() < 30.3
    columns = places(Views(mirror=True).reseeded(0))[1].round()
    assert columns.unique().tolist() == [30, 70] and 170 < (columns == 70).sum() < 230
    assert Views(noise=0.3)(torch.zeros(9, 1, 50, 50)).std() == pytest.approx(0.3, abs=0.02)


def test_only_a_recipe_that_flips_its_images_mirrors_them():
    def mirrors(*keys):
        return read_settings(Recipe, RECIPE, keys).settled().router.views.mirror

    assert not mirrors() and mirrors("data.augment.flip=true") and mirrors("router.views.mirror=true")
    assert not mirrors("data.augment.flip=true", "router.views.mirror=false")


def test_the_defence_is_the_default_but_for_the_papers_recipes_and_a_lone_baseline():
    def settled(path, *keys):
        recipe = read_settings(Recipe, path, keys).settled()
        return recipe.hardens_adapters, recipe.router.policy, bool(recipe.router.views)

    silent = ["output_dir=x", "data.source=y"]
    for path in (None, RECIPE, find_recipe("imagenet_clip")):
        assert settled(path, *silent) == (True, "gated", True)
    assert settled(None, *silent, "train.hardening.passes=0") == (False, "subset", True)
    assert settled(None, *silent, "model.backbone=vgg16") == (False, "subset", True)
    assert settled(None, *silent, "model.particles=1") == (False, "subset", False)
    papers = [name for name in shipped_recipes() if name.startswith("paper/")]
    assert papers and {settled(find_recipe(name)) for name in papers} == {(False, "subset", False)}


def test_cnns_train_and_answer_through_noisy_views(tmp_path, colours):
    keys = [*cnn_overrides(colours), "train.epochs=8", "router.views={noise: 0.1}", "router.strength=1"]
    model = clip_disco.load(finetune(tmp_path, *keys), router={"size": 4})
    red = torch.tensor([0.8, 0.15, 0.15]).view(1, 3, 1, 1).expand(30, 3, 16, 16)
    assert len(model(red).unique(dim=0)) == 30 and not model.is_exact
    assert model.accuracy(red[:1], torch.tensor([2]), 50) == 1


def test_an_attackers_surrogate_stands_behind_the_sets_views(hardened_set):
    model, images = clip_disco.load(hardened_set), torch.rand(2, 3, 32, 32)
    copy = clip_disco.load(hardened_set, router={"strength": 1})
    imitation = imitate(model, "copy", copy, images)
    assert imitation.defended.views == model.views and imitation.network.particles.strength == model.strength
    assert imitate(model, "victim", None, images).defended is model
    assert not imitate(model.first_particle(), "copy", copy, images).defended.is_random


@pytest.mark.parametrize("name", ["hardened_set", "gated_set", "cnn_set"])
@pytest.mark.filterwarnings("ignore")
def test_a_model_stays_random_when_compiled_and_refuses_to_be_traced(request, name, tmp_path):
    model = clip_disco.load(request.getfixturevalue(name))
    images = torch.rand(16, *model.preprocess.shape)
    compiled = torch.compile(torch.nn.Sequential(model), backend="aot_eager")
    assert not torch.equal(compiled(images), compiled(images))
    with pytest.raises(DiscoError, match="cannot be traced"):
        torch.onnx.export(model, (images,), tmp_path / "model.onnx", dynamo=False)
    with pytest.raises(Exception, match="cannot be traced"):
        torch.export.export(model, (images,))


def test_no_draw_of_an_unseeded_set_passes_through_a_narrow_seed(hardened_set, monkeypatch):
    model, seeds, default_rng = clip_disco.load(hardened_set), [], np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed=None: seeds.append(seed) or default_rng(0))
    images = torch.rand(8, 3, 32, 32)
    assert torch.equal(model(images), model(images)) and set(seeds) == {None}


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_set_answers_as_its_own_release_did(version):
    folder = FIXTURES / f"format_{version}"
    model = clip_disco.load(folder, seed=7, pretrained=FORMAT_1 / "backbone")
    assert_close(model(IMAGES), torch.tensor(json.loads((folder / "answers.json").read_text())), atol=1e-3, rtol=0)
    assert not model.views


def test_a_hardened_set_of_format_4_opens_whole():
    folder = FIXTURES / "format_4"
    model = clip_disco.load(folder, seed=7, pretrained=FORMAT_1 / "backbone")
    assert_close(model(IMAGES), torch.tensor(json.loads((folder / "answers.json").read_text())), atol=1e-3, rtol=0)
    assert model.routing == "gated 2 of 3, views, strength 0.5" and model.particles.has_shared


def test_a_protection_of_version_1_answers_as_it_did(tmp_path):
    folder = shutil.copytree(FIXTURES / "protected_1", tmp_path / "set")
    model = clip_disco.load(folder, seed=7, model=lambda images: 10 * images.mean((2, 3)))
    assert_close(model(IMAGES), torch.tensor(json.loads((folder / "answers.json").read_text())))


def test_protect_gives_views_only_to_a_model_that_can_bear_them(tmp_path):
    labels = torch.arange(400) % 2
    images = (0.3 + 0.4 * labels.view(-1, 1, 1, 1) + 0.02 * torch.randn(400, 1, 20, 20)).clamp(0, 1)
    stripes = torch.tensor([1.0, -1.0]).repeat(10)

    def by_brightness(batch):
        return torch.stack([0.5 - batch.mean((1, 2, 3)), batch.mean((1, 2, 3)) - 0.5], 1)

    def by_stripes(batch):
        return by_brightness(0.5 + (batch - 0.5) * stripes)

    folder = clip_disco.protect(by_brightness, (images, labels)).save(tmp_path / "set")
    assert clip_disco.load(folder, model=by_brightness).inner.views == Views(0.05, 0.05)
    striped = 0.5 + (images - 0.5) * stripes
    fragile = clip_disco.protect(by_stripes, (striped, labels))
    assert fragile.inner.views.shift <= 0.025 and (fragile(striped).argmax(1) == labels).float().mean() > 0.97
