"""Hardening, and the dial that decides how much of it is served."""

import shutil

import pytest
import torch
from helpers import RECIPE, adapters, cnn_overrides, events, finetune, hardened_overrides, refusal, weights
from helpers import write_colour_folders as write_colours
from torch.testing import assert_close

import clip_disco
from clip_disco import DiscoError, store
from clip_disco.attacks.norms import Ball
from clip_disco.cli import main
from clip_disco.data.sources import open_source
from clip_disco.defences.draws import Draws
from clip_disco.defences.routing import SubsetRouter
from clip_disco.training import strength
from clip_disco.training.patterns import Patterns

PLAIN = (torch.tensor([[40.0, 40, 200], [40, 200, 40], [200, 40, 40]]) / 255).repeat(8, 1)[..., None, None]


@pytest.fixture
def run(backbone, colours):
    return hardened_overrides(backbone, colours)


@pytest.fixture(scope="module")
def many_colours(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("many"), {"train": 4, "val": 36, "test": 4})


def part(folder, prefix):
    return {name: tensor for name, tensor in weights(folder).items() if name.startswith(prefix)}


def test_patterns_fill_the_radius_in_many_shapes_and_follow_the_gradient():
    clean = torch.full((300, 3, 56, 56), 0.5)
    patterns = Patterns(clean, Ball("linf", 0.05), 0.5, Draws(0))
    change = patterns.attacked() - clean
    assert change.abs().amax((1, 2, 3)).round(decimals=3).unique().tolist() == pytest.approx([0.02, 0.05])
    rows, columns = (change.diff(dim=axis).ne(0).any(1).any(4 - axis).sum(1) + 1 for axis in (2, 3))
    assert rows.min() <= 2 and rows.max() == 56 and (rows > 4 * columns).any() and (columns > 4 * rows).any()
    assert 15 < (change[:, 0] == change[:, 1]).all((1, 2)).sum() < 70
    patterns.add(torch.full_like(clean, 1e-9))
    assert (patterns.attacked() > clean).all()
    in_l2 = Patterns(clean, Ball("l2", 2.0), 0.5, Draws(0)).attacked() - clean
    assert_close(in_l2.flatten(1).norm(dim=1), torch.full((300,), 2.0))


def test_hardened_particles_resist_what_the_shared_adapter_alone_does_not(tmp_path, run):
    keys = ["model.lora.last_blocks=null", "model.head.trainable=true", "train.epochs=25"]
    finetune(tmp_path, *run, *keys, "train.hardening={epsilon: 0.28, lr: 5e-3, anchor: 1}")
    plain, hardened = (
        clip_disco.evaluate(
            clip_disco.load(tmp_path, router={"strength": level}, seed=0),
            PLAIN.expand(-1, -1, 32, 32),
            [0, 1, 2] * 8,
            attack="white-box",
            epsilon=0.1,
        )
        for level in (0, 1)
    )
    assert hardened.robust_accuracy > plain.robust_accuracy + 0.5
    assert min(plain.clean_accuracy, hardened.clean_accuracy) > 0.9


def test_hardening_never_touches_what_strength_0_serves(tmp_path, run):
    keys = [*run, "train.max_steps=3", "model.head.trainable=true"]
    mild, harsh = (finetune(tmp_path / str(size), *keys, f"train.hardening.epsilon={size}") for size in (0.01, 0.3))
    for prefix in ("shared.", "head."):
        assert_close(part(mild, prefix), part(harsh, prefix), atol=0, rtol=0)
    assert not any(torch.equal(tensor, weights(harsh)[name]) for name, tensor in part(mild, "adapters.").items())
    assert all(tensor.any() for tensor in part(mild, "shared.").values())
    assert not clip_disco.load(mild, router={"strength": 0}).is_random


def test_an_answer_is_one_pass_with_a_subset_of_the_adapters(hardened_set):
    model, rows = clip_disco.load(hardened_set), []
    model.particles.tower.blocks[-1].ln_2.register_forward_hook(
        lambda _, inputs, out: rows.append(out.shape[:2].numel())
    )
    assert len(model(torch.rand(1, 3, 32, 32).expand(50, -1, -1, -1)).unique(dim=0)) == 50 == sum(rows)
    assert model.routing == "gated 2 of 4, views, strength 0.5"


@pytest.mark.parametrize("replacement", [False, True])
def test_training_draws_the_subsets_that_are_served(backbone, replacement, no_gradients):
    particles, image = adapters(backbone).eval(), torch.rand(1, 3, 32, 32)
    router = SubsetRouter(3, 2, replacement, seed=0)
    gates = router.gates(1, 100, lambda *shape: torch.rand(1, 100, *shape))
    trained = particles.gated_logits(image.expand(100, -1, -1, -1), gates).mean(0)
    distances = torch.cdist(trained.double(), router.answers(particles, image, 100, "fp32")[:, 0].double())
    assert max(distances.amin(0).max(), distances.amin(1).max()) < 1e-4


def test_dividing_a_hardened_batch_changes_nothing(tmp_path, run):
    keys = [*run, "train.max_steps=2", "train.hardening.passes=1"]
    whole, parts = (finetune(tmp_path / str(count), *keys, f"train.accumulation={count}") for count in (1, 5))
    assert_close(weights(whole), weights(parts), atol=1e-3, rtol=0)


def test_cnns_harden_too(tmp_path, colours):
    keys = [*cnn_overrides(colours), "train.epochs=12", "train.lr=3e-3", "model.particles=2"]
    finetune(tmp_path / "plain", *keys)
    finetune(tmp_path / "hard", *keys, "train.hardening={passes: 2, norm: l2, epsilon: 4}")
    images, labels = PLAIN.expand(-1, -1, 16, 16), torch.tensor([0, 1, 2] * 8)
    plain, hard = (
        clip_disco.evaluate(clip_disco.load(tmp_path / name), images, labels, attack="white-box-l2", epsilon=4)
        for name in ("plain", "hard")
    )
    assert hard.robust_accuracy > plain.robust_accuracy + 0.3


def test_with_one_image_a_class_the_backbone_teaches_and_unlabelled_images_help(tmp_path, backbone, colours, caplog):
    data = write_colours(tmp_path / "data", {"train": 1})
    shutil.copytree(colours / "val", data / "test")
    keys = [*hardened_overrides(backbone, data), "train.max_steps=2", f"data.unlabelled={colours}", "data.balance=true"]
    folder = finetune(tmp_path / "set", *keys)
    assert "35 unlabelled images" in caplog.text  # of 60, the rest are the test images and one training image
    assert not any(tensor.any() for name, tensor in part(folder, "shared.").items() if name.endswith("lora_B"))
    assert all(tensor.any() for tensor in part(folder, "adapters.").values())
    manifest = store.read_manifest(folder)
    others = open_source(manifest.recipe.data.changed({"source": str(colours)})).splits
    assert (
        manifest.seen.has(others["train"], "train").all() and not manifest.seen.has(others["validation"], "train").any()
    )


def test_too_few_validation_images_give_a_fixed_strength_and_say_so(tmp_path, run, caplog):
    finetune(tmp_path, *run, "train.max_steps=1")
    assert "validation images cannot tell" in caplog.text and events(tmp_path, "calibrated")[0]["drop"] is None
    assert store.read_manifest(tmp_path).recipe.router.strength == strength.SAFE_STRENGTH
    with pytest.raises(DiscoError, match="validation images cannot tell"):
        clip_disco.tune(tmp_path)
    assert clip_disco.tune(tmp_path, router={"strength": 0.9}) == clip_disco.load(tmp_path).strength == 0.9


def test_the_strength_follows_the_allowed_cost_and_is_chosen_again_without_training(tmp_path, backbone, many_colours):
    keys = [*hardened_overrides(backbone, many_colours), "model.head.trainable=true", "train.epochs=8"]
    folder = finetune(tmp_path, *keys, "train.hardening={epsilon: 1, lr: 0.1, passes: 1}")  # ruinous at full strength
    (first,), trained = events(folder, "calibrated"), weights(folder)
    assert first["strength"] < 0.9 and events(folder, "test")[0]["against_ensemble"]["mean"] > -0.05
    assert main(["tune", str(folder), "router.clean_drop=0.9"]) == 0
    assert clip_disco.load(folder).strength == 1 and events(folder, "test")[1]["against_ensemble"]["mean"] < -0.1
    assert_close(weights(folder), trained, atol=0, rtol=0)


def test_tune_leaves_a_set_alone_that_has_nothing_to_tune_and_can_give_it_views(
    tmp_path, cnn_set, many_colours, capsys
):
    folder = shutil.copytree(cnn_set, tmp_path / "set")
    assert "nothing to turn" in refusal(capsys, "tune", folder) and "not a trained set" in refusal(
        capsys, "tune", "gone"
    )
    assert (folder / "set.json").read_bytes() == (cnn_set / "set.json").read_bytes()
    clip_disco.tune(folder, router={"views": {"shift": 0.1}, "strength": 0.5})
    assert clip_disco.load(folder).views.shift == 0.05


def test_an_unhardened_set_goes_on_as_the_shared_adapter(tmp_path, run, clip_set, hardened_set, capsys):
    slow = ["train.max_steps=1", "train.lr=1e-9", "train.hardening.lr=1e-9"]
    finetune(tmp_path / "on", *run, *slow, f"init_from={clip_set}")
    images = torch.rand(4, 3, 32, 32)
    before, after = (clip_disco.load(folder).first_particle()(images) for folder in (clip_set, tmp_path / "on"))
    assert_close(after, before, atol=1e-3, rtol=0)
    back = [f"output_dir={tmp_path / 'back'}", *run, f"init_from={hardened_set}", "train.hardening.passes=0"]
    assert "must harden too" in refusal(capsys, "finetune", RECIPE, *back)


def test_an_export_holds_the_shared_adapter_and_assembles_to_the_same_answers(tmp_path, hardened_set):
    assert main(["export", str(hardened_set), str(tmp_path / "out")]) == 0
    assert main(["assemble", str(tmp_path / "set"), str(tmp_path / "out"), f"like={hardened_set}"]) == 0
    assert main(["assemble", str(tmp_path / "plain"), str(tmp_path / "out")]) == 0
    images, own = torch.rand(4, 3, 32, 32), clip_disco.load(hardened_set)
    for name in ("out", "set", "plain"):
        other = clip_disco.load(tmp_path / name)
        assert_close(other.particle_logits(images), own.particle_logits(images), atol=0.02, rtol=0)
        assert other.views == own.views


def test_training_on_transferred_images_names_what_replaced_it(capsys):
    assert "replaced by train.hardening" in refusal(capsys, "finetune", RECIPE, "train.transfer.share=0.5")
