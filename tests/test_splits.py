"""Test images stay test images: in a source, in a set, and in the sets of earlier releases."""

import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import FORMAT_1, RECIPE, UNDEFENDED, events, finetune, refusal, weights
from PIL import Image
from stored_sets import FIXTURES, TINY_RECIPE, TINY_RUN, write_plain_colours
from test_data import source
from torch.testing import assert_close

import clip_disco
from clip_disco import DiscoError, store
from clip_disco.cli import main
from clip_disco.config.reading import read_settings
from clip_disco.config.recipe import DataPreview, DataSettings, Recipe
from clip_disco.config.study import HeldOutData
from clip_disco.data.seen import SeenImages
from clip_disco.data.splits import Splits, divide, without_repeats
from clip_disco.evaluation.held_out import held_out_images, without_training_images
from clip_disco.inspection.data_command import show_data
from clip_disco.models import backbone
from clip_disco.training.finetune import train_set

IMAGES = torch.linspace(0, 1, 1536).view(2, 3, 16, 16)


def names(images):
    return ["/".join(Path(path).parts[-2:]) for path in images.paths()]


def roles(root, **keys):
    splits = divide(source(root), DataSettings(source=".", **keys))
    return {name: role for role, images in vars(splits).items() for name in names(images)}


def held_out(folder, **keys):
    return names(held_out_images(store.read_manifest(Path(folder)), HeldOutData(**keys)))


def expected(version):
    return json.loads((FIXTURES / f"format_{version}" / "expected.json").read_text())


@pytest.fixture
def data(tmp_path, monkeypatch):
    """The stored sets' data and backbone, at the relative paths that they name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(backbone, "with_absolute_paths", lambda model: model)
    shutil.copytree(FORMAT_1 / "backbone", "backbone")
    return write_plain_colours(Path("data"))


def test_an_image_keeps_its_role_when_others_come_go_or_are_renamed(data):
    before = roles(data)
    write_plain_colours(data, 80)
    for name in ("red/0.ppm", "green/7.ppm"):
        (data / name).unlink()
        del before[name]
    (data / "blue/3.ppm").rename(data / "blue/z.ppm")
    before["blue/z.ppm"] = before.pop("blue/3.ppm")
    assert before.items() < roles(data).items() and len(set(before.values())) == 3


def test_the_shares_can_be_set_and_tiny_classes_give_up_nothing(data):
    write_plain_colours(data, 80)
    for index in range(4):
        Image.new("L", (4, 4), index).save((data / "grey").mkdir(exist_ok=True) or data / "grey" / f"{index}.pgm")
    found = roles(data, validation_share=0.1, test_share=0.5)
    shares = [list(found.values()).count(role) / len(found) for role in ("validation", "test")]
    assert shares == pytest.approx([0.1, 0.5], abs=0.07)
    assert {found[f"grey/{index}.pgm"] for index in range(4)} == {"train"}
    assert "validation" not in roles(data, validation_share=0).values()


def test_identical_files_count_once_and_large_ones_are_told_apart(tmp_path, caplog):
    noise = np.random.default_rng(0).integers(256, size=(4, 150, 150, 3), dtype=np.uint8)
    blank = np.zeros((2, 150, 150, 3), np.uint8)
    blank[1, 30, 30] = 1
    pictures = {
        "train": {"a.png": noise[0], "b.bmp": blank[0]},
        "val": {"c.png": noise[1], "d.png": noise[2]},
        "test": {"e.png": noise[0], "f.png": noise[1], "g.bmp": blank[1]},
    }
    for split, files in pictures.items():
        (tmp_path / split / "x").mkdir(parents=True)
        for name, pixels in files.items():
            Image.fromarray(pixels).save(tmp_path / split / "x" / name)
    splits = without_repeats(divide(source(tmp_path), DataSettings(source=".")))
    assert names(splits.validation) == ["x/d.png"] and sorted(names(splits.test)) == ["x/f.png", "x/g.bmp"]
    assert "1 of 3 test images are identical to training images" in caplog.text


def test_the_record_of_imagenet_is_small_misses_no_training_image_and_clears_the_held_out_ones():
    draw = np.random.default_rng(0)
    sizes = {"train": 1_281_167, "validation": 25_000, "test": 25_000, "others": 10_000}
    found = {
        role: SimpleNamespace(keys=draw.integers(2**64, size=n, dtype=np.uint64).view) for role, n in sizes.items()
    }
    others = found.pop("others")
    seen = SeenImages.of(found)
    assert 4.73e6 + len(seen.model_dump_json()) < 0.01 * 605e6
    assert seen.has(found["train"], "train").all() and not seen.has(found["test"], "train").any()
    assert seen.has(others, "train").mean() < 0.1


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_set_opens_whole_and_keeps_its_division_when_a_photo_is_added(data, version):
    folder, stored = FIXTURES / f"format_{version}", expected(version)
    model = clip_disco.load(folder)
    assert_close(model.particle_logits(IMAGES), torch.tensor(stored["logits"]), atol=1e-3, rtol=0)
    assert str(model.router) == "gated 2 of 3, spread 1.5"
    for count in (20, 24):
        time.sleep(0.02)  # a tick of the file system's clock
        for path in write_plain_colours(Path("new"), count).glob("*/2?.ppm"):
            shutil.copy(path, data / path.parent.name)
        assert [held_out(folder, split=role) for role in ("validation", "test")] == [
            stored["validation"],
            stored["test"],
        ]


@pytest.mark.parametrize("version", [2, 3])
def test_training_images_are_left_out_wherever_they_lie_and_whatever_they_are_called(data, version, caplog):
    folder, stored = FIXTURES / f"format_{version}", expected(version)
    copy = write_plain_colours(Path("copy"), 21)
    untrained = {*stored["validation"], *stored["test"], "red/20.ppm", "green/20.ppm", "blue/20.ppm"}
    for path in list(copy.glob("*/*")):
        path.rename(path.with_suffix(".pnm"))
    found = held_out(folder, source="copy", split="all")
    assert {name.replace("pnm", "ppm") for name in found} == untrained
    assert f"{63 - len(untrained)} of 63 images are the set's own training images" in caplog.text
    assert len(without_training_images(store.read_manifest(folder), source(copy).splits["train"])) == len(untrained)
    for name in found:
        (copy / name).unlink()
    with pytest.raises(DiscoError, match="nothing but its own training images"):
        held_out(folder, source="copy", split="all")


def test_images_that_were_saved_again_do_not_pass_for_test_images(data):
    for path in data.glob("*/*"):
        path.write_bytes(path.read_bytes() + b"\n")
    with pytest.raises(DiscoError, match="cannot be told from its training images"):
        held_out(FIXTURES / "format_3")


def test_an_earlier_set_without_its_data_needs_the_users_word(data):
    images, manifest = source(data.rename("moved")).splits["train"], store.read_manifest(FIXTURES / "format_2")
    with pytest.raises(DiscoError, match=r"data\.unseen=true"):
        without_training_images(manifest, images)
    assert len(without_training_images(manifest, images, unseen=True)) == 60


def test_an_earlier_set_finds_its_images_beside_a_table_that_it_passed_over(data):
    rows = [f"{name},{name[0]},{'test' if '1' in name else 'train'}" for name in names(source(data).splits["train"])]
    (data / "labels.csv").write_text("\n".join(["image,label,split", *rows]))
    assert held_out(FIXTURES / "format_2") == expected(2)["test"]


def test_an_earlier_releases_run_resumes_with_its_own_division(data, capsys):
    Path("cut").mkdir()
    shutil.copy(FIXTURES / "format_2" / "unfinished.safetensors", "cut/checkpoint.safetensors")
    Path("recipe.yaml").write_text(TINY_RECIPE)
    assert main(["finetune", "recipe.yaml", "output_dir=cut", *TINY_RUN]) == 0
    assert "Resuming after step 3 of 8" in capsys.readouterr().err and held_out("cut") == expected(2)["test"]
    assert_close(weights(Path("cut")), weights(FIXTURES / "format_2"), atol=0.02, rtol=0)
    shutil.copytree(FIXTURES / "format_2", "done")
    assert main(["finetune", "recipe.yaml", "output_dir=done", *TINY_RUN]) == 0
    assert "already holds this recipe's finished set" in capsys.readouterr().err


@pytest.mark.parametrize("version", [2, 3])
def test_a_set_goes_on_with_more_images_and_a_new_class(data, version, capsys):
    parent, more = FIXTURES / f"format_{version}", write_plain_colours(Path("more"), 30)
    (more / "black").mkdir()
    for index in range(8):
        Image.new("L", (4, 4), index).save(more / "black" / f"{index}.pgm")
    run = [*TINY_RUN, "data.source=more", f"init_from={parent}", "train.max_steps=1", "train.lr=1e-9"]
    run += UNDEFENDED
    child = finetune(Path("child"), *run)
    logits = clip_disco.load(child).particle_logits(IMAGES)
    assert store.read_manifest(child).classes == ["blue", "green", "red", "black"]
    assert_close(logits[..., :3], torch.tensor(expected(version)["logits"]), atol=1e-3, rtol=0)
    tested = held_out(child)
    old = [name for name in tested if (data / name).exists()]
    assert (
        sorted(old) == sorted(expected(version)["test"])
        and len(old) < len(tested) == events(child, "test")[0]["images"]
    )
    assert "model.particles=3" in refusal(capsys, "finetune", RECIPE, "output_dir=other", *run, "model.particles=4")


def test_cnns_train_on_given_images_and_go_on_to_a_new_class(data):
    small = ["model={backbone: mnist-cnn, particles: 2, image_size: 16}", "router.policy=subset", "train.max_steps=1"]
    found = source(data)
    images = found.splits["train"].take(found.splits["train"].labels < 2)
    recipe = read_settings(Recipe, RECIPE, [*small, "output_dir=first", "data.source=nowhere"])
    first = train_set(recipe, found.classes[:2], Splits(images.take(slice(4, None)), images.first(0), images.first(4)))
    assert events(first, "test")[0]["images"] == 4
    second = finetune(Path("second"), *small, "data.source=data", "init_from=first", "train.lr=1e-9")
    name = "networks.1.classifier.weight"
    assert len(weights(second)[name]) == 3
    assert_close(weights(second)[name][:2], weights(first)[name])


def test_the_data_command_prints_the_counts_and_draws_each_class(data, capsys):
    (data / "red").rename(data / "$\x1b[2J red$")
    counts = list(roles(data).values())
    for _ in range(2):  # its own sheet is neither data nor in the way
        show_data(DataPreview(data={"source": "data"}, output_dir="data"))
    printed = capsys.readouterr().out
    totals = ["(all)", *(str(counts.count(role)) for role in ("train", "validation", "test"))]
    assert totals in [line.split() for line in printed.splitlines()]
    assert "Labels come from the folders" in printed and r"$\x1b[2J red$" in printed and "\x1b" not in printed
    colours = {colour for _, colour in Image.open(data / "contact_sheet.png").convert("RGB").getcolors(2**20)}
    assert all(any(colour[channel] == 200 and sum(colour) < 320 for colour in colours) for channel in range(3))
    Image.new("L", (4, 4)).save("contact_sheet.png")
    with pytest.raises(DiscoError, match="not a contact sheet of this command"):
        show_data(DataPreview(data={"source": "data"}))
