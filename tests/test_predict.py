import csv
import io
import json
import shutil

import pytest
import torch
from helpers import cnn_overrides, finetune, refusal
from PIL import Image

import clip_disco
from clip_disco.cli import main
from clip_disco.guard.stored import read_fitted


def predict(capsys, *arguments, status=0):
    capsys.readouterr()
    assert main(["predict", *map(str, arguments)]) == status
    return capsys.readouterr()


@pytest.mark.parametrize(("answer", "shown"), [("label", 0), ("top-1", 1), ("top2", 2), ("top-9", 3), ("scores", 3)])
def test_an_answer_shows_what_its_format_allows_and_equals_the_models(cnn_set, colours, capsys, answer, shown):
    options = [f"answer={answer}", "router.size=4", "precision=fp32", "batch_size=5"]
    lines = list(map(json.loads, predict(capsys, cnn_set, colours / "val", *options, "format=jsonl").out.splitlines()))
    assert [line["file"] for line in lines] == sorted(map(str, (colours / "val").rglob("*.png")))
    model = clip_disco.load(cnn_set, router={"size": 4})
    logits = model(torch.stack([model.preprocess(Image.open(line["file"])) for line in lines]))
    expected = (logits / getattr(read_fitted(cnn_set), "temperature", 1)).softmax(1)
    for line, chances in zip(lines, expected, strict=True):
        assert line["label"] == line["file"].split("/")[-2] == model.classes[line["index"]]
        assert [score["probability"] for score in line.get("scores", [])] == pytest.approx(
            chances.topk(shown).values.tolist(), abs=1e-5
        )
    rows = list(csv.DictReader(io.StringIO(predict(capsys, cnn_set, colours / "val", *options, "format=csv").out)))
    assert [row["label"] for row in rows] == [line["label"] for line in lines]
    assert sum(name.startswith("probability") for name in rows[0]) == shown


def test_each_image_gets_its_own_draw_of_the_sets_router(gated_set, colours, capsys):
    same = [colours / "val" / "red" / "0.png"] * 6
    assert len(set(predict(capsys, gated_set, *same, "format=jsonl").out.splitlines())) == 6
    assert predict(capsys, gated_set, *same, "seed=1").out == predict(capsys, gated_set, *same, "seed=1").out


def test_odd_names_stay_text_and_a_bad_file_costs_only_its_own_row(tmp_path, colours, monkeypatch, capsys):
    data = shutil.copytree(colours, tmp_path / "data")
    for split in ("train", "val"):
        (data / split / "red").rename(data / split / "=[bold]é")
    folder = finetune(tmp_path / "set", *cnn_overrides(data), "train.epochs=8")
    monkeypatch.chdir(tmp_path)
    shutil.copy(colours / "val" / "red" / "0.png", "seed=1.JPEG")
    (tmp_path / "broken.jpg").write_text("<html>")
    printed = predict(capsys, folder, "broken.jpg", "seed=1.JPEG", "format=csv", status=2)
    broken, red = csv.DictReader(io.StringIO(printed.out))
    assert (broken["label"], red["label"], red["error"]) == ("", "'=[bold]é", "") and "none of JPEG" in broken["error"]
    assert "1 of 2 files got no answer" in printed.err and "broken.jpg" in printed.err
    assert "=[bold]é" in predict(capsys, folder, "seed=1.JPEG").out
    assert "no such file" in refusal(capsys, "predict", folder, "missing.png")
    assert "has no images" in refusal(capsys, "predict", folder, folder)


def test_a_files_name_reaches_neither_the_terminal_nor_a_spreadsheet_as_a_command(tmp_path, cnn_set, colours, capsys):
    for name in ("a\r=1+1.png", "b\x1b[2J.png", "caf\udce9.png"):
        shutil.copy(colours / "val" / "red" / "0.png", tmp_path / name)
    for kind in ("table", "csv"):
        printed = predict(capsys, cnn_set, tmp_path, f"format={kind}").out
        assert all(name in printed for name in (r"a\r=1+1.png", r"b\x1b[2J.png", r"caf\xe9.png"))
        assert printed.replace("\n", "").isprintable()


def test_draws_are_averaged_and_a_doubtful_answer_is_unsure(gated_set, colours, capsys):
    def lines(*keys):
        printed = predict(capsys, gated_set, *[colours / "val" / "red" / "0.png"] * 12, "format=jsonl", *keys).out
        return list(map(json.loads, printed.splitlines()))

    def log_odds(*keys):
        return torch.tensor([line["scores"][0]["probability"] for line in lines("seed=0", *keys)]).double().logit()

    assert log_odds("draws=25").std() < log_odds().std() / 2
    middle = float(log_odds().quantile(0.5).sigmoid())
    found = lines("seed=0", f"min_confidence={middle}")
    assert sum(line["unsure"] for line in found) == 6
    for line in found:
        assert line["unsure"] == (line["scores"][0]["probability"] < middle) == (line["label"] is None)
    photo = [gated_set, colours / "val" / "red" / "0.png", "min_confidence=1"]
    assert "(unsure)" in predict(capsys, *photo).out
    (row,) = csv.DictReader(io.StringIO(predict(capsys, *photo, "format=csv").out))
    assert (row["label"], row["unsure"]) == ("", "True")
