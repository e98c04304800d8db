import csv
import json
import re
import shutil
from html.parser import HTMLParser

import pytest
import torch
from helpers import FORMAT_1, attack, cnn_overrides, finetune, refusal

from clip_disco.cli import main
from clip_disco.evaluation.results import Row
from clip_disco.evaluation.worst_case import fooled_within, worst_cases


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def row(attack, epsilon, *trials, **fields):
    shared = {"defence": "disco", "router": "", "strategy": "plain", "queries": 9, "images": 2, "scoring": "exact"}
    clean = {"clean_accuracy": 1, "clean_interval": (0, 1), "clean_images": 2}
    return Row(attack=attack, epsilon=epsilon, trial_scores=trials, **shared | clean | fields)


def test_the_worst_case_is_taken_for_each_image_and_trial_within_the_radius():
    rows = [
        row("square-linf", 0.1, [0, 1], [1, 1]),
        row("square-linf", 0.2, [1, 1], [0, 1]),
        row("rays", 0.2, [1, 0.5], [1, 0.5]),
        row("transfer", 0.2, [1, 0], [1, 0], surrogate="given"),
        row("white-box", 0.1, [0, 0], [0, 0], surrogate="victim"),
        row("nes-linf", 0.3, status="n/a"),
        row("square-l2", 0.1, [0, 0], [0, 0], norm="l2"),
    ]
    cases = [(case.norm, case.epsilon, case.opponent[:7], case.image_scores) for case in worst_cases(rows)]
    assert cases == [
        ("linf", 0.1, "without", [0.5, 1]),
        ("linf", 0.2, "without", [0, 0.5]),
        ("linf", 0.2, "with a ", [0, 0]),
        ("l2", 0.1, "without", [0, 0]),
    ]
    assert worst_cases(rows)[1].image_attacks == ["square-linf", "rays"]


def test_the_chance_of_being_fooled_on_retries_is_not_underrated_by_sampling():
    assert fooled_within(torch.tensor([0.9, 1.0]), None)[10] == pytest.approx((1 - 0.9**10) / 2)
    sampled = (torch.rand(50, 20_000) < 0.95).double().mean(0)
    chances = fooled_within(sampled, 50)
    assert max(chances) == 50 and chances[50] == pytest.approx(1 - 0.95**50, abs=0.01)


def test_the_page_stands_alone_and_keeps_users_text_as_text(tmp_path, colours):
    name = '<img src=x onerror="go()"> & {{ 7 * 7 }} é'
    data = shutil.copytree(colours, tmp_path / "data")
    for split in ("train", "val"):
        (data / split / "red").rename(data / split / name)
    folder = finetune(tmp_path / "<b>set", *cnn_overrides(data), "train.epochs=8")
    plan = ["attacks=[square-linf, rays, transfer]", "epsilons=[0.2, 0.6]", "defences=[single, disco]", "images=9"]
    results = attack(folder, folder / "attack", *plan)
    page = Page(folder / "attack" / "results.html")
    assert name in page.text and "<b>set" in page.text and not {"b", "script", "link"} & {tag for tag, _ in page.tags}
    pictures = [attributes for tag, attributes in page.tags if tag == "img"]
    assert all(picture["src"].startswith("data:image/") for picture in pictures)
    charts = " ".join(picture["alt"] for picture in pictures)
    assert (
        "Worst case without a surrogate, l∞" in charts
        and "rays at l∞ 0.6" in charts
        and charts.count("Difference") == 12
    )
    assert all(f"{case['robust_accuracy']:.2%}" in page.text for case in results["worst_cases"])

    table = list(csv.DictReader((folder / "attack" / "results.csv").open()))
    assert [line["robust_accuracy"] for line in table] == [
        str(row["robust_accuracy"]).replace("None", "n/a") for row in results["rows"]
    ]
    before = re.sub(r"data:image/svg[^\"]*", "", (folder / "attack" / "results.html").read_text())
    (folder / "attack" / "results.html").unlink()
    assert main(["report", str(folder)]) == 0
    assert re.sub(r"data:image/svg[^\"]*", "", (folder / "attack" / "results.html").read_text()) == before


def test_results_of_the_first_release_open_and_formulas_stay_text(tmp_path, capsys):
    results = json.loads((FORMAT_1 / "results.json").read_text())
    results["rows"][0]["defence"] = "=1+1"
    (tmp_path / "results.1.json").write_text(json.dumps(results))
    assert main(["report", str(tmp_path / "results.1.json")]) == 0
    printed = capsys.readouterr().out
    assert all(f"{row['robust_accuracy']:.2%}" in printed for row in results["rows"])
    assert next(csv.DictReader((tmp_path / "results.1.csv").open()))["defence"] == "'=1+1"
    assert "no such file" in refusal(capsys, "report", tmp_path)
    (tmp_path / "results.json").write_text("[")
    assert "not a results file" in refusal(capsys, "report", tmp_path)
