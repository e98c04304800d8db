"""One labelled set, in whatever layout, gives the same images, labels and roles, or a refusal that names the cause."""

import csv
import json
import random
import re
from pathlib import Path
from typing import NamedTuple

import datasets
import numpy as np
import openpyxl
import pytest
from test_data import SMALL, put_images, source

from clip_disco import DiscoError
from clip_disco.config.recipe import DataSettings
from clip_disco.data.splits import divide
from clip_disco.data.summary import check_trainable

CLASSES = ["cat", "sea lion", "żółw", "train", "test_tube", "apple", "ant"]
SPLIT_WORDS = {
    "train": ["train", "Training", "seg_train", "train2017", "training_set"],
    "validation": ["val", "valid", "Validation", "seg_val", "dev"],
    "test": ["test", "Testing", "seg_test", "test1", "TEST"],
}


class Example(NamedTuple):
    number: int  # also its grey level
    label: str
    split: str

    @property
    def file(self):
        return b"P5 8 8 255\n" + bytes([self.number] * 64)


def examples(draw):
    classes = draw.sample(CLASSES, draw.randint(2, 3))
    splits = draw.choice([["train"], ["train", "test"], ["train", "validation", "test"]])
    cells = [(label, split) for label in classes for split in splits for _ in range(draw.randint(6, 8))]
    return [Example(number, *cell) for number, cell in zip(draw.sample(range(256), len(cells)), cells, strict=True)]


def put(path, example):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(example.file)


def write_table(path, header, rows, draw):
    rows = draw.sample(rows, len(rows))
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in (header, *rows):
            book.active.append(row)
        book.save(path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows))
    elif path.suffix == ".txt":
        path.write_text("".join(" ".join(row) + "\n" for row in rows), encoding="utf-8")
    else:
        with path.open("w", encoding=draw.choice(["utf-8", "utf-8-sig", "utf-16", "cp1250"]), newline="") as file:
            csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else draw.choice(",;")).writerows([header, *rows])


def split_folders(found, draw):
    if all(example.split == "train" for example in found):
        return {"train": ""}
    return {split: draw.choice(words) for split, words in SPLIT_WORDS.items()}


def class_folders(root, found, draw):
    names, wrapper = split_folders(found, draw), draw.choice(["", "archive", "my set/data"])
    pattern = draw.choice(
        [
            "{split}/{label}",
            "{split}/{split}/{label}",
            "{split}/images/{label}",
            "{split}/{label}/images",
            "{split}/batch_{batch}/{label}",
            "{split}/{label}/2024-01-0{batch}",
            "{split}/{letter}/{label}",
            "{label}/{split}",
        ]
    )
    for place, (number, label, split) in enumerate(found):
        folder = pattern.format(split=names[split], label=label, batch=place % 2 + 1, letter=label[0])
        put(root / wrapper / folder.lstrip("/") / f"{number}.pgm", found[place])


def one_table(root, found, draw):
    names, suffix = split_folders(found, draw), draw.choice([".csv", ".tsv", ".jsonl", ".xlsx"])
    folder = draw.choice(["", "images", "batch{batch}", "{label}", "{split}"])
    written = draw.choice(["{path}", "{name}", "{stem}", "C:\\Users\\me\\{name}", "/data/upload/3/{name}"])
    classes, one_hot, flags = sorted({example.label for example in found}), draw.random() < 0.3, draw.random() < 0.4
    rows = []
    for number, label, split in found:
        path = Path(folder.format(batch=number % 3, label=label, split=names[split]), f"img{number}.pgm")
        put(root / path, Example(number, label, split))
        labels = [int(label == name) for name in classes] if one_hot else [label]
        splits = [split == "validation", split == "test"] if flags else [names[split].lower() and split]
        rows.append([written.format(path=path, name=path.name, stem=path.stem), *labels, *splits])
    header = [draw.choice(["image", "file_name", "id"]), *(classes if one_hot else [draw.choice(["label", "Class"])])]
    header += ["is_valid", "is_test"] if flags else [draw.choice(["split", "Set", "subset", "Usage"])]
    write_table(root / f"labels{suffix}", header, rows, draw)


def a_table_for_each_split(root, found, draw):
    """The splits number their files alike. With `mixed`, the training images lie in class folders."""
    suffix, is_inside, mixed = draw.choice([".csv", ".jsonl", ".txt", ".xlsx"]), *(draw.random() < 0.5 for _ in "ab")
    for split in dict.fromkeys(example.split for example in found):
        own, name = [example for example in found if example.split == split], draw.choice(SPLIT_WORDS[split])
        is_foldered = mixed and split == "train"
        for place, example in enumerate(own):
            put(root / name / (example.label if is_foldered else "") / f"{place}.pgm", example)
        if not is_foldered:
            path = root / name / f"metadata{suffix}" if is_inside else root / f"{name}{suffix}"
            write_table(path, ["file_name", "label"], [[f"{n}.pgm", one.label] for n, one in enumerate(own)], draw)


def parquet(root, found, draw):
    columns = {"image": [{"bytes": one.file, "path": None} for one in found], "label": [one.label for one in found]}
    table = datasets.Dataset.from_dict(columns | {"split": [one.split for one in found]})
    table.cast_column("image", datasets.Image()).shuffle(draw.randrange(9)).to_parquet(root / "train.parquet")


def contents(root, **keys):
    """Each image, by its grey level, with its class and its role."""
    found = source(root, **keys)
    return sorted(
        (level, found.classes[label], role)
        for role, images in vars(divide(found, DataSettings(source="."))).items()
        if len(images)
        for level, label in zip(
            images.read(np.arange(len(images)), SMALL)[:, 0, 0, 0].tolist(), images.labels, strict=True
        )
    )


@pytest.mark.parametrize("seed", range(24))
def test_every_layout_gives_the_same_images_labels_and_roles(tmp_path, seed):
    draw = random.Random(seed)
    found = examples(draw)
    for example in found:
        put(tmp_path / "plain" / example.split / example.label / f"{example.number}.pgm", example)
    expected = contents(tmp_path / "plain")
    assert [row[:2] for row in expected] == sorted(example[:2] for example in found)
    for write in (class_folders, one_table, a_table_for_each_split, *([parquet] if seed % 8 == 0 else [])):
        (root := tmp_path / str(draw.random())).mkdir()
        write(root, found, draw)
        try:
            assert contents(root) == expected, write.__name__
        except DiscoError as error:
            # These files leave two things open: an encoding, and whether a folder `train` is the vehicle.
            if "looks like a split" in str(error):
                assert "train" in {example.label for example in found}
                continue
            assert "data.encoding=cp1250" in str(error), write.__name__
            if len(list(root.rglob("*.csv"))) < 2:
                assert contents(root, encoding="cp1250") == expected


def layout(root, *entries):
    """Images by their paths, and text files as `path: text`."""
    for entry in entries:
        name, _, text = entry.partition(": ")
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8") if text else put_images(root, name)
    return root


def read(root, **keys):
    found = source(root, **keys)
    return {
        Path(path).relative_to(root).as_posix(): f"{found.classes[label]} {split}"
        for split, images in found.splits.items()
        for path, label in zip(images.paths(), images.labels, strict=True)
    }


PETS = ["cat/a.png", "dog/b.png"]
FLAT = ["images/0.png", "images/1.png", "images/2.png"]
READABLE = {
    "a flat split beside class folders": (
        [
            *("train/n01/images/a.png", "train/n02/images/b.png", "val/images/v.png", "test/images/t.png"),
            *("train/n01/n01_boxes.txt: a.png\t0\t1\t5\t6", "val/val_annotations.txt: v.png\tn02\t0\t1\t5\t6"),
            "wnids.txt: n01\nn02",
        ],
        {
            "train/n01/images/a.png": "n01 train",
            "train/n02/images/b.png": "n02 train",
            "val/images/v.png": "n02 validation",
        },
    ),
    "lists of splits": (
        ["images/cat/1.png", "images/dog/2.png", "meta/train.txt: cat/1", "meta/test.txt: dog/2", "README.txt: Pets"],
        {"images/cat/1.png": "cat train", "images/dog/2.png": "dog test"},
    ),
    "a table that numbers the folders": (
        [*PETS, "labels.csv: image,label,is_training_img\na.png,0,1\nb.png,1,0"],
        {"cat/a.png": "cat train", "dog/b.png": "dog test"},
    ),
    "a table that names numbered folders": (
        ["0/a.png", "1/b.png", "labels.csv: image,label\na.png,cat\nb.png,dog"],
        {"0/a.png": "cat train", "1/b.png": "dog train"},
    ),
    "a table for each batch": (
        ["mon/a.png", "mon/b.png", "mon/x.csv: file,kind\na.png,x\nb.png,y"],
        {"mon/a.png": "x train", "mon/b.png": "y train"},
    ),
    "a missing file with a namesake in another split": (
        ["train/1.png", "train/2.png", "test/1.png", "train.csv: id,label\n1,x", "test.csv: id,label\n1,x\n2,y"],
        {"train/1.png": "x train", "test/1.png": "x test"},
    ),
    "a missing file with a namesake in another batch": (
        ["batch1/1.png", "batch2/2.png", "labels.csv: image,label\nbatch1/1.png,x\nbatch1/2.png,y"],
        {"batch1/1.png": "x train"},
    ),
    "a test table without labels": (
        [*FLAT, "train.csv: id,site,label\n0,p,x\n1,q,y", "test.csv: id,site\n2,p"],
        {"images/0.png": "x train", "images/1.png": "y train"},
    ),
    "numbers that lost their zeros": (["007.png", "labels.csv: id,label\n7,x"], {"007.png": "x train"}),
    "our own output": (
        [*PETS, "runs/one/set.json: {}", "runs/one/inspect/regions.png", "out/inspection.json: {}", "out/a.png"],
        {"cat/a.png": "cat train", "dog/b.png": "dog train"},
    ),
    "letters as classes": (["A/A1.png", "B/B1.png"], {"A/A1.png": "A train", "B/B1.png": "B train"}),
    "noisy copies of the folders' labels": (
        [*PETS, "noisy.csv: path,noise_0,noise_50,is_valid\ncat/a.png,cat,dog,False\ndog/b.png,dog,cat,True"],
        {"cat/a.png": "cat train", "dog/b.png": "dog validation"},
    ),
    "splits nested twice": (
        ["train/train/cat/a.png", "train/train/dog/a.png", "test/test/cat/a.png"],
        {"train/train/cat/a.png": "cat train", "train/train/dog/a.png": "dog train", "test/test/cat/a.png": "cat test"},
    ),
    "a split column beside class folders": (
        [*PETS, "labels.csv: image,label,split\ncat/a.png,cat,train\ndog/b.png,dog,test"],
        {"cat/a.png": "cat train", "dog/b.png": "dog test"},
    ),
    "batches with JSON Lines": (
        ["batch0/0.png", "batch1/1.png", 'metadata.jsonl: {"file_name": "batch1/1.png", "label": "dog"}'],
        {"batch1/1.png": "dog train"},
    ),
    "a column for each class": (
        ["valid/a.png", "valid/b.png", "valid/_classes.csv: filename, cat, dog\na.png, 1, 0\nb.png, 0, 1"],
        {"valid/a.png": "cat validation", "valid/b.png": "dog validation"},
    ),
    "an annotation tool's paths": (
        [*FLAT, "project.csv: id,image,choice\n1,/data/upload/3/0.png,cat"],
        {"images/0.png": "cat train"},
    ),
    "captions": ([*PETS, "cat/a.txt: a.png shows a cat"], {"cat/a.png": "cat train", "dog/b.png": "dog train"}),
}


@pytest.mark.parametrize("case", READABLE)
def test_a_layout_with_one_reading_is_read(tmp_path, case):
    entries, expected = READABLE[case]
    assert read(layout(tmp_path, *entries)) == expected


AMBIGUOUS = {
    "two columns of labels": (
        ["batch0/0.png", "batch1/1.png", "labels.csv: image,species,owner\n0.png,cat,Jo\n1.png,dog,Jo"],
        "label_column=species",
    ),
    "two columns of numbers": ([*FLAT, "labels.csv: id,img_id,label\n1,0,cat\n2,1,dog"], "image_column=img_id"),
    "two tables": (
        [*FLAT, "new.csv: image,label\n0.png,cat\n1.png,dog", "old.csv: image,label\n0.png,x\n1.png,y"],
        "labels=new.csv",
    ),
    "a table against the folders": ([*PETS, "labels.csv: image,label\na.png,dog\nb.png,cat"], "labels=folders"),
    "two levels of folders": (["indoor/cat/a.png", "indoor/dog/b.png", "outdoor/cat/c.png"], "class_level=2"),
    "two columns of splits": (
        [*FLAT, "labels.csv: image,label,a,b\n0.png,cat,train,test\n1.png,dog,train,train"],
        "split_column=a",
    ),
}


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_several_readings_are_shown_with_the_key_that_chooses(tmp_path, case):
    entries, choice = AMBIGUOUS[case]
    with pytest.raises(DiscoError, match=f"\n  data.{choice}: ") as refusal:
        source(layout(tmp_path, *entries))
    assert len(re.findall(r"\n  data\.", str(refusal.value))) == 2
    assert source(tmp_path, **dict([choice.split("=")])).classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["train/cat.0.png", "test1/0.png", "sampleSubmission.csv: id,label\n0,0"], "No labels.*folders are splits"),
        (["batch0/a.png", "batch1/b.png"], "only group files"),
        (["a/ant.png", "b/bee.png"], "only group files"),
        ([*PETS, "unsorted/c.png"], "'unsorted' does not look like a class"),
        ([*PETS, "val/c.png"], "'val' looks like a split"),
        ([*PETS, "more/cat/c.png"], "'more/cat' is a class inside another"),
        ([*PETS, "labels.csv: image,label\nx1.png,cat"], "none of its images, such as 'x1.png'.*such as 'a.png'"),
        ([*PETS, "labels.csv: image_id,label\nx1,cat"], "none of its images, such as 'x1'"),
        ([*PETS, "labels.jsonl: {"], "line 1: should be one JSON object"),
        ([*PETS, "labels.xlsx: text"], "Cannot read the workbook"),
        ([*FLAT, "labels.csv: image,label\n0.png,cat|dog"], "several labels"),
        ([*FLAT, "labels.csv: image,label\n0.png,cat dog\n1.png,cat\n2.png,dog"], "several labels"),
        ([*FLAT, "labels.csv: image,cat,dog\n0.png,1,1\n1.png,0,1"], "several labels"),
        ([*FLAT, 'labels.jsonl: {"image": "0.png", "label": ["cat", "dog"]}'], "several labels"),
        (["train/cat/a.png", "train/dog/a.png", "val/cats/a.png"], r"validation split has 1 classes.*\['cats'\]"),
    ],
)
def test_a_layout_that_cannot_train_is_refused_with_its_cause(tmp_path, entries, message):
    with pytest.raises(DiscoError, match=message):
        check_trainable(source(layout(tmp_path, *entries)))


def test_a_column_that_repeats_the_folders_does_not_make_them_classes(tmp_path):
    layout(tmp_path, "north/a.png", "south/b.png", "labels.csv: image,site,species\na.png,north,cat\nb.png,south,cat")
    assert source(tmp_path).classes == ["north", "south"]
    layout(tmp_path, "south/c.png", "labels.csv: image,site,species\na.png,north,cat\nb.png,south,cat\nc.png,south,dog")
    with pytest.raises(DiscoError, match=r"data\.label_column=species"):
        source(tmp_path)


def test_a_code_page_is_asked_for_where_it_changes_a_label(tmp_path):
    (layout(tmp_path, *FLAT) / "labels.csv").write_text("image,label\n0.png,żółw", encoding="cp1250")
    with pytest.raises(DiscoError, match=r"data\.encoding=cp1250: \['żółw'\]"):
        source(tmp_path)
    assert source(tmp_path, encoding="cp1250").classes == ["żółw"]
    (tmp_path / "labels.csv").write_text("image,label\n0.png,猫", encoding="shift_jis")
    assert source(tmp_path, encoding="shift_jis").classes == ["猫"]


def test_linked_folders_are_read_and_second_names_are_named(tmp_path, caplog):
    root = layout(tmp_path, "data/cat/a.png", "data/dog/b.png", "far/c.png", "birds/d.png") / "data"
    for link, target in {"cat/more": "far", "bird": "birds", "latest": "data/cat", "dog/up": "."}.items():
        (root / link).symlink_to(tmp_path / target)
    assert read(root) == {
        "bird/d.png": "bird train",
        "cat/a.png": "cat train",
        "cat/more/c.png": "cat train",
        "dog/b.png": "dog train",
    }
    assert "latest'" in caplog.text and "up'" in caplog.text


def test_a_file_name_outside_utf_8_is_read_and_a_class_name_is_refused(tmp_path):
    found = source(layout(tmp_path, *PETS, "cat/caf\udce9.png")).splits["train"]
    assert len(found.read(np.arange(3), SMALL)) == 3 and found.paths()[1].endswith(r"caf\xe9.png")
    with pytest.raises(DiscoError, match=r"th\\xe9 is not in UTF-8"):
        source(layout(tmp_path, "th\udce9/a.png"))


def test_a_workbook_gives_splits_by_sheet_and_one_label_to_merged_cells(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the photos"])
    for name, rows in {"Train": [[0, "cat"], [1]], "Test": [[2, "cat"]]}.items():
        sheet = book.create_sheet(name)
        for row in (["id", "label"], *rows):
            sheet.append(row)
    book["Train"].merge_cells("B2:B3")
    book.save(layout(tmp_path, *FLAT) / "labels.xlsx")
    assert list(read(tmp_path).values()) == ["cat train", "cat train", "cat test"]
