import io
import os
import shutil
import subprocess
import sys
import unicodedata

import datasets
import numpy as np
import open_clip
import pytest
import torch
from helpers import write_colour_folders
from PIL import Image
from timm.data import ImageNetInfo

from clip_disco import DiscoError
from clip_disco.config.recipe import AugmentSettings, DataSettings, Recipe, SourceSettings
from clip_disco.data import batches
from clip_disco.data.augment import augment
from clip_disco.data.batches import Batches
from clip_disco.data.class_names import class_words
from clip_disco.data.images import Preprocess, decode
from clip_disco.data.sources import open_source
from clip_disco.data.splits import divide
from clip_disco.training.earlier_sets import divide_by_order
from clip_disco.training.start import with_head

SMALL = Preprocess(size=(8, 8))
CPU = torch.device("cpu")


def source(location, **settings):
    return open_source(SourceSettings(source=str(location), **settings))


def put_images(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(root / path, "PNG")
    return root


def table(labels, image="image", label="label"):
    return datasets.Dataset.from_dict({image: [Image.new("L", (8, 8), 9)] * len(labels), label: labels})


def files(images):
    return {image["path"] for image in images.table[images.rows.tolist()]["image"]}


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"train": 4, "Valid": 3, "TEST": 2}, (12, 9, 6)),
        ({"train": 4, "val": 4}, (12, 6, 6)),
        ({"train": 4, "test": 1}, (12, 1, 2)),
        ({"": 20}, (48, 6, 6)),
        ({"": 5}, (9, 3, 3)),
        ({"train": 4}, (12, 0, 0)),
    ],
)
def test_an_earlier_sets_images_have_one_role_each_wherever_the_folder_lies(tmp_path, sizes, expected):
    roles = divide_by_order(source(write_colour_folders(tmp_path / "a", sizes)))
    found = [files(images) for images in (roles.train, roles.validation, roles.test)]
    assert tuple(map(len, found)) == expected and len(set.union(*found)) == sum(expected)
    assert np.ptp(np.bincount(roles.test.labels, minlength=3)) <= 1
    moved = divide_by_order(source(shutil.move(tmp_path / "a", tmp_path / "b")))
    assert moved.test.rows.tolist() == roles.test.rows.tolist()


def test_the_dividing_rule_of_earlier_sets_never_changes(tmp_path):
    # Saved sets rely on it to find their test images.
    assert divide_by_order(source(write_colour_folders(tmp_path, {"": 10}))).test.rows.tolist() == [2, 28, 13]


def test_splits_share_one_class_list_in_numeric_order(tmp_path):
    found = source(put_images(tmp_path, "train/1/a.png", "train/10/a.png", "train/2/a.png", "val/10/a.JPEG"))
    assert found.classes == ["1", "2", "10"] and found.splits["validation"].labels.tolist() == [2]


def test_classes_may_have_the_names_of_splits(tmp_path):
    assert source(put_images(tmp_path, "train/a.png", "bus/test_1.png")).classes == ["bus", "train"]


def test_clutter_is_passed_over_and_accents_match(tmp_path, caplog):
    decomposed = unicodedata.normalize("NFD", "café")
    put_images(tmp_path, "train/café/a.png", "train/tea/a.png", f"val/{decomposed}/a.png", "train/tea/b.psd")
    put_images(tmp_path, "__MACOSX/train/tea/a.png", "train/tea/._a.png", "train/.ipynb_checkpoints/a.png")
    found = source(tmp_path)
    assert found.classes == ["café", "tea"] and len(found.splits["train"]) == 2
    assert "b.psd" in caplog.text


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["a.png"], "no images in class folders"),
        (["train/a.png", "test/a.png"], "has no class folders"),
        (["seg_train/a.png", "seg_test/a.png"], "folders are splits"),
        (["train/steam/a.png", "bus/a.png"], "looks like a split"),
        (["train/cat/a.png", "val/Cat/a.png"], "'cat' is spelled 'Cat'"),
        (["train/x/a.png", "val/x/a.png", "valid/x/a.png"], "both name the validation split"),
    ],
)
def test_layouts_without_labels_are_refused(tmp_path, paths, message):
    with pytest.raises(DiscoError, match=message):
        source(put_images(tmp_path, *paths))


def test_parquet_with_names_for_labels_and_unlabelled_rows(tmp_path, caplog):
    table(["dog", "cat", None], "img", "kind").to_parquet(tmp_path / "train.parquet")
    table(["dog"], "img", "kind").to_parquet(tmp_path / "test.parquet")
    with pytest.raises(DiscoError, match=r"data\.label_column"):
        source(tmp_path)
    found = source(tmp_path, label_column="kind")
    assert found.classes == ["cat", "dog"]
    assert [found.splits[split].labels.tolist() for split in ("train", "test")] == [[1, 0], [1]]
    assert "1 of 3 train rows have no label" in caplog.text
    assert (found.splits["train"].read(np.arange(2), SMALL) == 9).all()


def test_imagenet_as_the_hub_has_it(monkeypatch):
    names = ImageNetInfo().label_descriptions()
    names[517] = "crane2"
    splits = {"train": [0, 1], "validation": [0, 0, 1, 1], "test": [-1, -1]}
    asked = []
    hub = {
        split: table(labels).cast_column("label", datasets.ClassLabel(names=names)) for split, labels in splits.items()
    }
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, revision: asked.append(revision) or hub)
    found = source("ILSVRC/imagenet-1k", revision="4603483")
    roles = divide(found, DataSettings(source="ILSVRC/imagenet-1k"))
    assert found.classes[0] == "n01440764"
    assert sorted([*roles.validation.labels, *roles.test.labels]) == [0, 0, 1, 1] and len(roles.test)
    assert asked == ["4603483"]


def test_a_gated_data_set_explains_its_terms(monkeypatch):
    def gated(name, subset, revision):
        raise datasets.exceptions.DatasetNotFoundError("is a gated dataset")

    monkeypatch.setattr(datasets, "load_dataset", gated)
    with pytest.raises(DiscoError, match=r"terms accepted at https://huggingface\.co/datasets/ILSVRC/imagenet-1k"):
        source("ILSVRC/imagenet-1k")


def test_class_names_become_distinct_words(caplog):
    words = class_words(ImageNetInfo().label_names(), {})
    assert words[0] == "tench" and len(set(words)) == 1000 and not caplog.text
    assert class_words(["n02084071", "sea_lion", "c7"], {"c7": "crack"}) == ["dog", "sea lion", "crack"]
    class_words(["Cat", "cat"], {})
    assert "share the prompt words" in caplog.text
    with pytest.raises(DiscoError, match="no class 'dgo'"):
        class_words(["dog"], {"dgo": "a dog"})


@pytest.mark.parametrize("workers", [0, 1])
def test_images_are_decoded_only_as_they_are_used(tmp_path, monkeypatch, workers, caplog):
    (put_images(tmp_path, "x/a.png", "x/b.png") / "x/b.png").write_bytes(b"not an image")
    monkeypatch.setattr(batches, "KEEP_BYTES", 8 * 8 * 3)
    data = Batches(source(tmp_path).splits["train"], SMALL, CPU, workers=workers, keep=True)
    stream = data.at([np.array([0]), np.array([1])])
    assert next(stream)[0].shape == (1, 3, 8, 8) and not caplog.text
    assert not list(stream) and list(data.unreadable) == [1] and "b.png" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="other systems cannot fork safely")
def test_a_script_without_a_main_guard_runs_once_with_decoding_workers(tmp_path):
    put_images(tmp_path / "images", "x/a.png", "y/b.png")
    (tmp_path / "script.py").write_text(
        "import torch\n"
        "from test_data import SMALL, Batches, source\n"
        "data = Batches(source('images').splits['train'], SMALL, torch.device('cpu'), workers=1)\n"
        "print([labels.tolist() for _, labels in data])\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout == "[[0, 1]]\n", done.stderr


@pytest.mark.parametrize("keep", [False, True])
def test_an_unreadable_image_is_left_out_or_filled_in_and_named_once(tmp_path, keep, caplog):
    whole = (put_images(tmp_path, "x/a.png", "x/b.png", "y/c.png") / "x/b.png").read_bytes()
    (tmp_path / "x/b.png").write_bytes(whole[:45])
    images = source(tmp_path).splits["train"]
    dropping = Batches(images, SMALL, CPU, keep=keep)
    assert [labels.tolist() for _ in range(2) for _, labels in dropping] == [[0, 1]] * 2
    assert caplog.text.count("b.png") == 1 and dropping.readable().tolist() == [0, 2]
    assert [labels.tolist() for _, labels in Batches(images, SMALL, CPU, keep=keep, fills=True)] == [[0, 1, 1]]
    shutil.rmtree(tmp_path)
    with pytest.raises(DiscoError, match="3 images in a row are unreadable"):
        list(Batches(images, SMALL, CPU))


def test_a_kept_set_gives_the_same_batches(colours):
    images = source(colours).splits["train"]
    kept, lazy = (Batches(images, SMALL, CPU, keep=keep) for keep in (True, False))
    assert kept.kept is not None
    torch.testing.assert_close(list(kept.at([np.array([30, 2])])), list(lazy.at([np.array([30, 2])])))


@pytest.mark.parametrize("size", [(333, 500), (501, 224), (8, 8), (227, 224)])
@pytest.mark.parametrize("resize", ["shortest", "squash"])
def test_pixels_equal_open_clips(size, resize):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
    theirs = open_clip.image_transform(224, is_train=False, mean=(0, 0, 0), std=(1, 1, 1), resize_mode=resize)
    assert torch.equal(Preprocess(size=(224, 224), resize=resize)(image), theirs(image))


def stored(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return decode({"bytes": file.getvalue(), "path": None}, SMALL).int()


def test_pixel_formats_give_the_same_picture():
    levels = np.tile(np.arange(8, dtype=np.uint8) * 30, (8, 1))
    picture = Image.fromarray(levels)
    turned = Image.Exif()
    turned[0x0112] = 6
    for variant in (
        stored(picture.convert("CMYK"), "TIFF"),
        stored(picture.convert("P"), "PNG"),
        stored(picture.convert("RGBA"), "PNG"),
        stored(Image.fromarray(levels.astype(np.uint16) * 257), "PNG"),
        stored(picture.rotate(90), "PNG", exif=turned),
        stored(picture, "PNG", exif=b"Exif\0\0broken"),
    ):
        assert (variant == torch.tensor(levels)).all()
    assert (stored(picture.convert("RGB"), "WEBP", lossless=True) == torch.tensor(levels)).all()
    assert (stored(picture.convert("RGB").convert("CMYK"), "JPEG", quality=100) - torch.tensor(levels)).abs().max() <= 2
    assert (stored(Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG") == 255).all()


def test_augmentation_flips_shifts_and_turns_each_image_by_its_own_noise():
    images = torch.rand(2, 3, 8, 12)
    noise = torch.tensor([[0.0, 0.999, 0.5, 1.0, 0.5], [0.9, 0.5, 0.5, 0.5, 0.5]])
    flipped, shifted, turned = (
        augment(images, noise, AugmentSettings(**change))
        for change in ({"flip": True}, {"shift": 0.25}, {"rotate": 90})
    )
    torch.testing.assert_close(flipped, torch.stack([images[0].flip(-1), images[1]]))
    torch.testing.assert_close(shifted[0, ..., :-3], images[0, ..., 3:])
    torch.testing.assert_close(turned[0, ..., 2:10], images[0, ..., 2:10].rot90(1, (1, 2)))
    torch.testing.assert_close(turned[1], images[1])


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_photo_gives_nearly_the_pixels_of_a_whole_decoding(tmp_path, orientation):
    blotches = Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8))
    exif, path, preprocess = Image.Exif(), tmp_path / "photo.jpg", Preprocess(size=(224, 224))
    exif[0x0112] = orientation
    blotches.resize((4000, 3000)).save(path, exif=exif, quality=90)
    with Image.open(path) as photo:
        difference = decode({"bytes": None, "path": str(path)}, preprocess).float() - preprocess.to_uint8(photo)
    assert difference.abs().mean() < 0.5 and difference.abs().max() <= 4


def test_sixteen_bits_keep_their_range_and_twelve_are_asked_about():
    levels = np.tile(np.arange(8, dtype=np.uint16) * 30, (8, 1))
    assert (stored(Image.fromarray(levels * 257), "PPM") == torch.tensor(levels.astype(int))).all()
    twelve = Image.fromarray((levels * (4095 / 255)).round().astype(np.uint16))
    with pytest.raises(DiscoError, match=r"reach only 3372.*data\.bits=12"):
        stored(twelve, "TIFF")
    assert Preprocess(size=(8, 8), bits=12).to_uint8(twelve)[0].tolist() == levels.tolist()


@pytest.mark.parametrize(
    ("colour", "key"), [(9, 9), ((1, 2, 3), (1, 2, 3)), (20481, 20481), ((1, 2, 3), (265, 521, 777))]
)
def test_a_colour_key_is_transparent(colour, key):
    mode = "RGB" if isinstance(colour, tuple) else "L" if colour < 256 else "I;16"
    assert (stored(Image.new(mode, (8, 8), colour), "PNG", transparency=key) == 255).all()


def test_a_heic_photo_is_found_and_read(tmp_path):
    (tmp_path / "red").mkdir()
    Image.new("RGB", (64, 64), (200, 40, 40)).save(tmp_path / "red" / "IMG_1.HEIC")
    pixels = source(tmp_path).splits["train"].read(np.arange(1), SMALL)
    assert pixels[0, :, 4, 4].tolist() == pytest.approx([200, 40, 40], abs=4)


@pytest.mark.parametrize(
    ("classes", "trainable"),
    [
        (["0", "1", "2"], True),
        (["class_a", "class_b"], True),
        (["SKU1042", "SKU77"], True),
        (["ox", "boeing_747", "7"], False),
        (["n01440764", "n01443537"], False),
    ],
)
def test_class_names_without_meaning_get_a_trained_head(classes, trainable):
    def head(**keys):
        recipe = Recipe(output_dir=".", data={"source": "."}, model={"head": keys})
        return with_head(recipe, classes, None).model.head.trainable

    assert head() is trainable and head(trainable=False) is False
    assert head(templates="the number {}") is head(descriptions=dict.fromkeys(classes, "words")) is False
