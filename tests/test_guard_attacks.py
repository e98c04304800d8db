"""Guarded rows of the benchmark: what is charged, what counts as lost, and that the opponents have teeth."""

import pytest
import torch
from guarded_sets import pictures, with_guard
from helpers import attack
from toy_models import Plain, zeros

from clip_disco import Attack
from clip_disco.attacks.goal import Goal
from clip_disco.attacks.settings import AttackSettings
from clip_disco.config.use import GuardLimits
from clip_disco.defences.guarded import Guarded
from clip_disco.evaluation.guarding import GuardRules
from clip_disco.evaluation.harness import Setup, attack_batch
from clip_disco.guard.features import Features
from clip_disco.guard.likeness import Likeness

IMAGES = pictures(4, seed=5)


@pytest.fixture(scope="module")
def likeness():
    return Likeness.fit(Features(0), Features(0).read(None, pictures(600)))


def run(likeness, model, name, is_random=False, marks=(), limits=GuardLimits(), **settings):  # noqa: B008
    victim = Guarded(Plain(model, is_random), GuardRules(likeness, limits, pictures(50, seed=3)))
    settings = AttackSettings(**{"attack": name, "epsilon": 0.03, "queries": 60, "draws": 20} | settings)
    return attack_batch(Setup(victim, victim, settings, marks=marks), IMAGES, Goal(zeros(4)), 0)[0]


def steady(images):
    return torch.stack([1 + images.mean((1, 2, 3)), torch.zeros(len(images))], 1)


@pytest.mark.parametrize("name", ["evolution-linf", "square-linf", "nes-linf"])
def test_refusals_are_charged_and_each_image_has_the_whole_limit(likeness, name):
    outcome = run(likeness, steady, name, epsilon=0.01)
    assert outcome.answered.tolist() == [5] * 4 and outcome.queries.min() > 40 and outcome.scores.eq(1).all()


@pytest.mark.parametrize(("step", "is_lost"), [(0.03, True), (0.04, False)])
def test_one_wrong_answer_within_the_radius_loses_the_image_as_it_can_be_replayed(likeness, step, is_lost):
    class Lucky(Attack):
        def run(self, oracle, rng):
            for change in (0.0, 0.001, step):
                oracle.losses(oracle.everyone, (oracle.clean + change).clamp(0, 1))

    def wrong_once(images):
        return steady(images).flip(1) if torch.equal(images, (IMAGES + step).clamp(0, 1)) else steady(images)

    outcome = run(likeness, wrong_once, Lucky, is_random=True, marks=[2, 3])
    assert outcome.scores.tolist() == [1 - is_lost] * 4 and outcome.curve.tolist() == [[1, 1 - is_lost]] * 4
    assert outcome.falls.eq(3).all() == outcome.distances.gt(0.029).all() == is_lost


def test_disguises_get_answers_and_break_what_a_plain_attack_cannot(likeness):
    pattern = torch.nn.functional.interpolate(torch.randn(1, 3, 2, 2).sign(), 16)[0] / (3 * 16 * 16)

    def model(images):  # each image is 0.6 radii from its boundary, wherever the disguises move it
        distances = (images[:, None] - IMAGES).flatten(2)
        moved = images - IMAGES[distances.norm(dim=2).argmin(1)]
        return torch.stack([0.6 * 0.03 - (moved * pattern).sum((1, 2, 3)), torch.zeros(len(images))], 1)

    plain = run(likeness, model, "evolution-linf", queries=200)
    hidden = run(likeness, model, "disguise", queries=200, disguise={"cells": 2, "kinds": ["tiles", "blend"]})
    assert (
        plain.scores.mean() >= 0.75
        and hidden.scores.mean() <= 0.25
        and hidden.answered.sum() > 2 * plain.answered.sum()
    )


def test_flushing_buys_the_limit_again_and_is_charged(likeness):
    def answered(share):
        section = {"images": 10, "share": share, "kinds": "tint", "amplitude": 0.1}
        outcome = run(
            likeness,
            steady,
            "disguise-flush",
            limits=GuardLimits(capacity=500),
            queries=160,
            epsilon=0.005,
            disguise_flush=section,
        )
        assert outcome.queries.eq(160).all()
        return outcome.answered

    assert answered(0.94).eq(4).logical_not().all() and answered(0.63).ge(15).all()


def test_an_optimised_disguise_gets_more_answers_than_a_plain_one(likeness):
    section = {"kinds": "tint"}
    plain = run(likeness, steady, "disguise", queries=25, disguise=section)
    optimised = run(likeness, steady, "disguise-optimised", queries=25, disguise_optimised=section | {"reach": 0.2})
    assert optimised.answered.sum() > 1.5 * plain.answered.sum()


def test_the_standard_suite_guards_a_set_and_says_what_met_it(tmp_path, gated_set):
    folder = with_guard(gated_set, tmp_path / "set")
    small = ["queries=12", "images=1", "draws=2", "curve_points=0", "clean_images=0", "transfer.steps=1"]
    results = attack(folder, tmp_path / "a", *small, "attacks=null", "defences=guarded", "surrogate.epochs=0.1")
    rows = {row["attack"]: row for row in results["rows"]}
    assert set(rows) > {"disguise", "disguise-flush", "disguise-optimised", "evolution-linf", "transfer-copy"}
    assert 0 < rows["evolution-linf"]["mean_answered"] < rows["evolution-linf"]["mean_queries"]
    assert not any("knew its guard" in note for note in results["notes"])
    results = attack(folder, tmp_path / "b", *small, "defences=[disco,blacklight]")
    assert [row["mean_answered"] is None for row in results["rows"]] == [True, False]
    assert any("on blacklight knew its guard" in note for note in results["notes"])
