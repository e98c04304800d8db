import unicodedata
from pathlib import Path

import pytest
from helpers import cnn_overrides, events, finetune
from test_data import put_images, source

from clip_disco import DiscoError
from clip_disco.training.earlier_sets import order_digest

CLEAN = "image,label\nimages/a.png,café\nimages/b é.png,tea\nimages/c.png,tea\n"
EXPECTED = {"train": {"a.png": "café", "b é.png": "tea", "c.png": "tea"}}


@pytest.fixture
def photos(tmp_path):
    return put_images(tmp_path, "images/a.png", "images/b é.png", "images/c.png")


def labels_of(found):
    return {
        split: {
            Path(image["path"]).name: found.classes[label]
            for image, label in zip(images.table["image"], images.labels, strict=True)
        }
        for split, images in found.splits.items()
    }


SPELLINGS = {
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "excel's unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows-1252 with semicolons": ("sep=;\n" + CLEAN.replace(",", ";")).encode("cp1252"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN).encode(),
    "title and blank rows": ("Labels,2024\n,\n" + CLEAN.replace("\n", "\n\n")).encode(),
    "spaces and quotes": CLEAN.replace(",", ' , "').replace("\n", '"\n').encode(),
    "trailing commas": CLEAN.replace("\n", ",,\n").encode(),
    "no header": CLEAN.partition("\n")[2].encode(),
    "another language": CLEAN.replace("image,label", "Datei,Klasse").encode(),
    "backslashes and another machine": CLEAN.replace("images/", "C:\\Users\\me\\images\\").encode(),
    "bare ids": CLEAN.replace("image,", "id,").replace("images/", "").replace(".png", "").encode(),
    "other letter case": CLEAN.replace("png", "PNG").replace("image,label", "File Name,LABEL").encode(),
    "pandas' index, reordered": ",label,image\n0,tea,c.png\n1,café,a.png\n2,tea,b é.png\n".encode(),
    "joined twice": (CLEAN * 2).encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_label_file_reads_the_same_however_it_was_saved(photos, spelling):
    (photos / "labels.csv").write_text(CLEAN, encoding="utf-8")
    clean = source(photos)
    (photos / "labels.csv").write_bytes(SPELLINGS[spelling])
    for found in (source(photos), source(photos / "labels.csv")):
        assert labels_of(found) == EXPECTED and order_digest(found) == order_digest(clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "a.png,tea\n", "line 5: 'a.png' is listed before"),
        (CLEAN.replace("café", "black, iced"), "line 2: more values than columns"),
        (CLEAN.replace("café", '"café'), "quote left open"),
        ("image,colour,shape\na.png,red,round\n", r"data\.label_column=colour: .*\n.*data\.label_column=shape"),
        ("image,label,label\na.png,red,round\n", "two columns named"),
        ("image,label,split\na.png,red,tuning\n", "line 2: the split 'tuning'"),
        ("image,label\nz.png,red\n", "none of its images"),
        (CLEAN.replace("c.png,tea", "c.png,Tea."), "'Tea.' and 'tea' look like one class"),
        ("image,label\na.png,\n", "no row has a label"),
        ("image,label\n", "lists no images"),
        ("", "lists no images"),
    ],
)
def test_an_ambiguous_label_file_is_refused_with_its_cause(photos, text, message):
    (photos / "labels.csv").write_text(text, encoding="utf-8")
    with pytest.raises(DiscoError, match=message):
        source(photos / "labels.csv")
    with pytest.raises(DiscoError, match=message):
        source(photos)


def test_unlabelled_missing_and_unlisted_images_are_counted(photos, caplog):
    put_images(photos, "images/d.png", "images/e.png")
    (photos / "labels.csv").write_text("file,kind,note\na.png,10.0,x\nc.png,2.0\nd.png,\ngone.png,2.0\n")
    assert source(photos, label_column="kind").classes == ["2", "10"]
    assert all(words in caplog.text for words in ("3 images have no label", "images/d.png", "gone.png"))


@pytest.mark.parametrize(
    "files",
    [
        {"labels.csv": "path,class,Split\ntrain/1.png,x,Train\ntrain/2.png,y,train\ntest/1.png,y,test\n"},
        {
            "train.csv": "id,label\n1,x\n2,y\n",
            "test_labels.csv": "id,label\n1,y\n",
            "sample_submission.csv": "id,label\n1,x",
        },
        {
            "train/metadata.csv": "file_name,label\n1.png,x\n2.png,y\n",
            "test/metadata.csv": "file_name,label\n1.png,y\n",
        },
    ],
)
def test_splits_come_from_a_column_a_files_name_or_its_folder(tmp_path, files):
    put_images(tmp_path, "train/1.png", "train/2.png", "test/1.png")
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    found = source(tmp_path)
    assert labels_of(found) == {"train": {"1.png": "x", "2.png": "y"}, "test": {"1.png": "y"}}
    assert found.splits["test"].table[0]["image"]["path"] == str(tmp_path / "test/1.png")


def test_folders_that_are_batches_are_not_taken_for_classes(tmp_path):
    put_images(tmp_path, "monday/a.png", "monday/b.png", "tuesday/a.png")
    (tmp_path / "labels.csv").write_text("image,label\nmonday/a.png,x\nmonday/b.png,y\ntuesday/a.png,y\n")
    with pytest.raises(DiscoError, match=r"(?s)data\.labels=labels\.csv: .*'x', 'y'.*data\.labels=folders: .*'monday'"):
        source(tmp_path)
    assert source(tmp_path / "labels.csv").classes == ["x", "y"]
    (tmp_path / "labels.csv").write_text("image,label\na.png,x\n")
    assert source(tmp_path, labels="folders").classes == ["monday", "tuesday"]
    for location in (tmp_path, tmp_path / "labels.csv"):
        with pytest.raises(DiscoError, match="could be"):
            source(location)


def test_a_csv_trains_like_its_class_folders(tmp_path, colours):
    rows = [f"{path};{path.parent.name};{path.parts[-3]}" for path in colours.rglob("*.png")]
    (tmp_path / "labels.csv").write_text("\n".join(["photo;colour;split", *rows]))
    overrides = ["train.max_steps=3", "data.image_column=photo", "data.label_column=colour"]
    listed = finetune(tmp_path / "listed", *cnn_overrides(tmp_path / "labels.csv"), *overrides)
    foldered = finetune(tmp_path / "foldered", *cnn_overrides(colours), overrides[0])
    assert [entry["loss"] for entry in events(listed, "step")] == [entry["loss"] for entry in events(foldered, "step")]
