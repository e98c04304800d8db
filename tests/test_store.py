import json
import shutil

import huggingface_hub
import pytest
import torch
from helpers import FORMAT_1, adapters, weights, write_backbone
from PIL import Image
from torch.testing import assert_close

import clip_disco
from clip_disco import DiscoError, store


def edit_manifest(folder, **changes):
    path = folder / "set.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def copied(tmp_path, clip_set):
    return shutil.copytree(clip_set, tmp_path / "set")


@pytest.mark.parametrize("trained", ["clip_set", "cnn_set"])
def test_a_saved_set_loads_to_the_same_logits(tmp_path, request, trained):
    folder = request.getfixturevalue(trained)
    particles, recipe = clip_disco.load(folder).particles, store.read_manifest(folder).recipe
    for tensor in particles.own_state().values():
        tensor.copy_((tensor * (1 + torch.rand(tensor.shape))).half())  # new values that the file can hold
    store.save_set(tmp_path, particles, recipe, "digest")
    images = torch.rand(3, *particles.preprocess.shape)
    assert torch.equal(clip_disco.load(tmp_path).particle_logits(images), particles.all_logits(images))


def test_half_precision_barely_moves_the_logits(tmp_path, backbone, clip_set):
    particles = adapters(backbone, count=4, classes=3, rank=4, last_blocks=2)
    store.save_set(tmp_path, particles, store.read_manifest(clip_set).recipe, "digest")
    images = torch.rand(3, 3, 32, 32)
    assert_close(clip_disco.load(tmp_path).particle_logits(images), particles.all_logits(images), atol=0.01, rtol=0)


def test_a_set_holds_no_backbone_weights(clip_set):
    assert {name.split(".")[0] for name in weights(clip_set)} == {"adapters", "head"}
    assert {path.name for path in clip_set.iterdir()} == {
        "set.json",
        "particles.safetensors",
        "guard.safetensors",
        "metrics.jsonl",
    }


def test_a_moved_backbone_is_accepted_and_a_different_one_refused(tmp_path, clip_set):
    write_backbone(tmp_path / "same")
    write_backbone(tmp_path / "other", seed=1)
    write_backbone(tmp_path / "gelu", quick_gelu=False)
    assert clip_disco.load(clip_set, pretrained=tmp_path / "same").classes == ["blue", "green", "red"]
    with pytest.raises(DiscoError, match="fingerprint"):
        clip_disco.load(clip_set, pretrained=tmp_path / "other")
    with pytest.raises(DiscoError, match=r"activation QuickGELU.*has GELU"):
        clip_disco.load(clip_set, pretrained=tmp_path / "gelu")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "set.json").unlink(), "not a trained set"),
        (lambda folder: (folder / "set.json").write_text("{"), "damaged"),
        (lambda folder: (folder / "particles.safetensors").write_bytes(b"cut"), "cut short or altered"),
        (lambda folder: edit_manifest(folder, format_version=5), "format version 5"),
        (lambda folder: edit_manifest(folder, classes=["one"]), "does not hold the model"),
    ],
)
def test_a_damaged_set_is_refused(copied, damage, message):
    damage(copied)
    with pytest.raises(DiscoError, match=message):
        clip_disco.load(copied)


@pytest.mark.parametrize("trained", ["clip_set", "cnn_set"])
def test_each_image_gets_the_mean_logits_of_its_own_subset(request, trained):
    model = clip_disco.load(request.getfixturevalue(trained), seed=0)
    image = model.preprocess(Image.new("RGB", (50, 70), "red"))[None]
    each = model.particle_logits(image)[:, 0]
    means = each[torch.combinations(torch.arange(4))].mean(1)
    distance, subset = (model(image.expand(200, -1, -1, -1))[:, None] - means).abs().amax(2).min(1)
    assert distance.max() < 1e-4 and len(subset.unique()) == 6
    assert model.classes[each.mean(0).argmax()] == "red"


def test_the_hosts_seed_neither_fixes_the_draws_nor_is_disturbed(clip_set):
    images = torch.rand(32, 3, 32, 32)

    def answers(**options):
        torch.manual_seed(1)
        logits = clip_disco.load(clip_set, **options)(images)
        assert torch.equal(torch.rand(2), torch.rand(2, generator=torch.Generator().manual_seed(1)))
        return logits

    assert not torch.equal(answers(), answers())
    assert torch.equal(answers(seed=5), answers(seed=5))


def test_the_router_can_change_at_load(cnn_set):
    images = torch.rand(100, 3, 16, 16)
    whole = clip_disco.load(cnn_set, router={"policy": "subset", "size": 4})
    assert_close(whole(images), whole.particle_logits(images).mean(0))
    assert not torch.allclose(clip_disco.load(cnn_set, router={"size": 4, "replacement": True})(images), whole(images))
    for router, message in (({"size": 5}, "router.size is 5"), ({"sise": 1}, "router.sise: unknown key")):
        with pytest.raises(DiscoError, match=message):
            clip_disco.load(cnn_set, router=router)


def test_queries_never_change_a_loaded_set(cnn_set):
    model = clip_disco.load(cnn_set)
    torch.nn.Sequential(model).train()(torch.rand(4, 3, 16, 16))
    assert_close(model.particles.own_state(), weights(cnn_set), atol=0, rtol=0)


def test_images_are_checked(clip_set):
    model = clip_disco.load(clip_set)
    assert model(torch.rand(0, 3, 32, 32)).shape == (0, 3)
    for images, message in ((torch.rand(1, 3, 40, 40), "shape"), (torch.randn(1, 3, 32, 32), "Normalisation")):
        with pytest.raises(DiscoError, match=message):
            model(images)


def test_gradients_reach_the_pixels(clip_set):
    images = torch.rand(2, 3, 32, 32, requires_grad=True)
    clip_disco.load(clip_set)(images)[:, 0].sum().backward()
    assert images.grad.flatten(1).any(1).all()


def test_a_hub_name_loads_but_a_slip_in_a_folders_name_does_not_download(tmp_path, cnn_set, monkeypatch):
    revisions = []

    def download(name, revision, allow_patterns):
        revisions.append(revision)
        assert set(allow_patterns) == {"set.json", "particles.safetensors", "guard.safetensors"}
        if name != "team/colours":
            raise ConnectionError("no route")
        return str(cnn_set)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert clip_disco.load("team/colours").classes == ["blue", "green", "red"]
    assert store.locate("team/colours@v1.0") == cnn_set and revisions == [None, "v1.0"]
    for name, message in (("team/other", "Hugging Face Hub: no route"), ("runs/dmeo", "not a trained set")):
        with pytest.raises(DiscoError, match=message):
            clip_disco.load(name)


def test_a_set_of_format_version_1_opens_whole():
    model = clip_disco.load(FORMAT_1, pretrained=FORMAT_1 / "backbone")
    logits = model.particle_logits(torch.linspace(0, 1, 1536).view(2, 3, 16, 16))
    assert_close(logits, torch.tensor(json.loads((FORMAT_1 / "logits.json").read_text())), atol=1e-3, rtol=0)
    assert (model.classes, str(model.router)) == (["blue", "green", "red"], "2 of 3")
