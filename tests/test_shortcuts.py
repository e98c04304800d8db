"""The standard suite spares images, and must still find what every attack on every image would."""

import json
import logging

import pytest
import torch
from helpers import attack, launch_two

from clip_disco.cli import main
from clip_disco.evaluation import jobs, outlook
from clip_disco.evaluation.pace import Pace
from clip_disco.evaluation.results import LOST
from clip_disco.evaluation.shortcuts import PILOT_IMAGES, Standing

SUITE = ("attacks=null", "images=8", "draws=10", "curve_points=1", "clean_images=0", "transfer.steps=3")
SUITE += ("transfer.samples=1", "surrogate.epochs=1", "disguise_optimised.steps=1")
MARGINS = torch.arange(20.0, 0, -1)


@pytest.fixture
def pilots(monkeypatch):
    monkeypatch.setattr("clip_disco.evaluation.shortcuts.pilots_pay", lambda images: True)


def attacked(margins, gains, scores=None):
    """The images that an attack meets, in order, if it would lower these margins by these gains."""
    standing = Standing(torch.ones_like(margins)[None] if scores is None else scores[None], margins[None])
    left = margins - gains
    return torch.cat(
        [*standing.groups(lambda group: ((left[None, group] > 0).float(), left[None, group])), torch.empty(0)]
    ).tolist()


def test_a_weaker_attack_meets_only_the_weakest_images():
    assert attacked(MARGINS, -2 + 0.05 * torch.randn(20)) == [19, 18, 17, 16]


def test_an_attack_goes_on_while_it_wins_and_while_images_are_within_its_reach():
    assert len(attacked(MARGINS, 1.5 * MARGINS)) == 20
    met = attacked(MARGINS, torch.full((20,), 7.5))
    assert set(range(13, 20)) <= set(met) and 0 not in met


def test_an_erratic_attack_seldom_spares_an_image_that_it_would_break():
    breakable = missed = 0
    for _ in range(200):
        margins, gains = 8 * torch.rand(32), 1.5 * torch.randn(32)
        wins = set((gains > margins).nonzero().flatten().tolist())
        breakable, missed = breakable + len(wins), missed + len(wins - set(attacked(margins, gains)))
    assert breakable > 300 and missed < 0.02 * breakable


def test_lost_images_are_spared_and_without_margins_no_other_is():
    scores = torch.tensor([1, LOST, 0.5, 0, 1, 1])
    assert [group.tolist() for group in Standing(scores[None], None).groups(None)] == [[0, 2, 4, 5]]
    assert sorted(attacked(torch.ones(6), torch.full((6,), 2.0), scores)) == [0, 2, 4, 5]


def cases(results):
    return {(case["defence"], case["epsilon"], case["opponent"]): case for case in results["worst_cases"]}


def queries(results):
    return sum(sum(row["image_queries"]) for row in results["rows"])


def test_shortcuts_save_queries_and_raise_no_worst_case(tmp_path, hardened_set, capsys, monkeypatch, pilots):
    monkeypatch.setattr("clip_disco.reports.charts.Charts.lines", lambda *_: b"")  # they take longer than the attacks
    keys = (*SUITE, "epsilons=[0.02,0.6]", "queries=12", "defences=[single,disco,guarded]")
    full = attack(hardened_set, tmp_path, *keys, "shortcuts=false")
    capsys.readouterr()
    quick = attack(hardened_set, tmp_path, *keys)
    assert [row["attack"] for row in quick["rows"]] == [row["attack"] for row in full["rows"]]
    assert not any(None in row["image_scores"] for row in full["rows"]) and queries(quick) < 0.7 * queries(full)
    assert cases(quick).keys() == cases(full).keys()
    # A smaller batch has other draws, and behind a guard one lucky draw decides an image.
    steady = [key for key in cases(full) if key[0] != "guarded" or key[1] == 0.02]
    figures = [(cases(quick)[key]["robust_accuracy"], cases(full)[key]["robust_accuracy"]) for key in steady]
    assert {whole for _, whole in figures} == {0, 1} and all(short == whole for short, whole in figures)
    copies = [row["files"] for row in quick["rows"] if (row["attack"], row["epsilon"]) == ("transfer-copy", 0.6)]
    assert copies[0] != copies[1] == copies[2]
    partial = [row for row in quick["rows"] if None in row["image_scores"]]
    assert {row["status"] for row in partial} == {"measured", "not needed"}
    assert all(row["images"] == 8 - row["image_scores"].count(None) for row in partial)
    assert not {"white-box", "transfer-copy"} & {row["attack"] for row in partial}
    printed = capsys.readouterr().out
    assert "weakest" in printed and "shortcuts=false" in printed
    assert main(["report", str(tmp_path)]) == 0


def test_a_defence_whose_scores_may_mislead_gets_no_pilot(tmp_path, cnn_set, pilots):
    rows = attack(cnn_set, tmp_path, *SUITE, "epsilons=0.001", "defences=[single,aaa]")["rows"]
    counts = {name: {row["images"] for row in rows if row["defence"] == name} for name in ("single", "aaa")}
    assert counts["aaa"] == {8} and min(counts["single"]) == PILOT_IMAGES


def test_small_images_get_no_pilot(tmp_path, cnn_set):
    rows = attack(cnn_set, tmp_path, *SUITE, "epsilons=0.001", "defences=single")["rows"]
    assert {row["images"] for row in rows} == {8}


def test_an_interrupted_suite_reports_the_sets_own_figures_and_resumes(tmp_path, cnn_set, monkeypatch, capsys, pilots):
    keys = (*SUITE, "epsilons=0.1", "defences=[single,disco]")
    whole, run, calls = attack(cnn_set, tmp_path / "whole", *keys), jobs.attack_batch, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) in (2, 9):
            raise KeyboardInterrupt
        return run(*arguments)

    monkeypatch.setattr(jobs, "attack_batch", interrupted)
    command = ["attack", str(cnn_set), f"output_dir={tmp_path / 'cut'}", "queries=20", *keys]
    capsys.readouterr()
    assert main(command) == 130
    printed = " ".join(capsys.readouterr().out.split())
    assert "This run is unfinished" in printed and "disco is right on" in printed and "only sends queries" in printed
    assert (main(command), main(command)) == (130, 0)
    assert json.loads((tmp_path / "cut/results.json").read_text())["rows"] == whole["rows"]
    assert not (tmp_path / "cut/results.1.json").exists()


def test_two_processes_share_the_pilots(tmp_path, hardened_set):
    launch_two("attack_eval.py", hardened_set, f"output_dir={tmp_path}", "queries=20", "defences=disco", *SUITE)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["complete"] and {row["images"] for row in results["rows"]} >= {PILOT_IMAGES, 8}


@pytest.mark.parametrize(("seconds", "images"), [(1e3, 8), (1e-9, 200)])
def test_the_suite_fits_its_time_and_gives_a_first_figure_before_it_prepares(
    tmp_path, hardened_set, monkeypatch, caplog, seconds, images
):
    monkeypatch.setattr(Pace, "_seconds", lambda *_: seconds)
    monkeypatch.setattr(outlook, "LOOK_SECONDS", 1e6)
    monkeypatch.setattr("clip_disco.evaluation.materials.PlanMaterials._remembered", lambda *_: 1 / 0)
    with caplog.at_level(logging.INFO), pytest.raises(ZeroDivisionError):
        attack(hardened_set, tmp_path, "attacks=null", "images=null")
    assert f"Attacking {images} images takes about" in caplog.text
    assert ("A first look: at linf 0.05, evolution-linf leaves" in caplog.text) == (images == 8)
    assert not (tmp_path / "copies").exists()
