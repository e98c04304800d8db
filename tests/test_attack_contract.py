"""What every attack must do."""

import re

import pytest
import torch
from helpers import ROOT
from toy_models import Linear, Spy, attack_directly, brightness, coin, constant, grey, zeros

from clip_disco import DiscoError, evaluate
from clip_disco.attacks.base import ATTACKS
from clip_disco.attacks.settings import STRATEGY_PARTS

KINDS = ATTACKS.built_in
RADII = {"linf": 0.05, "l2": 0.5, "l0": 3}
QUICK = {"pbo": {"starts": 2, "steps": 2}, "transfer": {"steps": 3}}

every_attack = pytest.mark.parametrize("attack", KINDS)
WHITE_BOXES = [name for name, kind in KINDS.items() if kind.surrogate == "victim"]
every_black_box = pytest.mark.parametrize("attack", [name for name in KINDS if name not in WHITE_BOXES])


def options(attack, **changes):
    return {"attack": attack, "epsilon": RADII[KINDS[attack].norm], "surrogate": brightness, **QUICK} | changes


def distances(norm, changes):
    if norm == "l0":
        return changes.ne(0).any(1).sum((1, 2))
    return torch.linalg.vector_norm(changes.flatten(1).double(), {"linf": torch.inf, "l2": 2}[norm], dim=1)


def assert_in_ball(attack, adversarial, images):
    norm = KINDS[attack].norm
    assert adversarial.shape == images.shape and adversarial.min() >= 0 and adversarial.max() <= 1
    assert distances(norm, adversarial - images).max() <= RADII[norm] + 1e-6


def test_the_documented_attacks_are_those_of_the_registry():
    page = (ROOT / "docs" / "attacks.md").read_text(encoding="utf-8")
    table = page[page.index("## Attacks") : page.index("| Key |")]
    assert {name for cell in re.findall(r"^\| (`.*?) \|", table, re.M) for name in re.findall("`(.*?)`", cell)} == set(
        KINDS
    )


@every_attack
@pytest.mark.parametrize(("shape", "queries"), [((3, 9, 14), 37), ((1, 12, 5), 150), ((1, 1, 1), 8), ((3, 2, 2), 1)])
@pytest.mark.parametrize("is_random", [False, True])
def test_it_keeps_to_the_budget_and_the_ball(attack, shape, queries, is_random):
    queries = min(queries, 22) if attack == "pbo" else queries
    images = torch.rand(3, *shape).mul(1.2).sub(0.3).clamp(0, 1) * 0.9
    spy = Spy(lambda batch: brightness(batch) + is_random * 0.02 * torch.randn(len(batch), 2))
    (outcome,) = attack_directly(spy, images, is_random, queries=queries, **options(attack))
    assert outcome.queries.max() <= queries and outcome.queries.sum() == sum(map(len, spy.batches))
    assert all(batch.min() >= 0 and batch.max() <= 1 for batch in spy.batches)
    assert_in_ball(attack, outcome.adversarial, images)


@pytest.mark.parametrize(
    ("attack", "part"),
    [(attack, part) for attack, kind in KINDS.items() for part in STRATEGY_PARTS if part in kind.strategies],
)
def test_every_strategy_charges_every_query(attack, part):
    model, images = Linear((1, 6, 7), slack=0.6, classes=6), torch.rand(3, 1, 6, 7)
    spy = Spy(lambda batch: model(batch) + 0.05 * torch.randn(len(batch), 6))
    queries = 23 if attack == "pbo" else 101
    settings = options(attack, strategy=part, queries=queries, eot={"samples": 3}, answer="top-4", surrogate=model)
    (outcome,) = attack_directly(spy, images, True, **settings)
    budget = queries * (3 if part == "eot-long" else 1)
    assert budget - 9 < outcome.queries.max() <= budget and outcome.queries.sum() == sum(map(len, spy.batches))
    assert_in_ball(attack, outcome.adversarial, images)


@every_attack
def test_a_seed_repeats_it(attack):
    def queries_and_result(seed):
        spy = Spy(Linear((3, 8, 8), slack=2.0))
        result = evaluate(
            spy, grey(0.5, 0.45), zeros(2), queries=14, seed=seed, **options(attack, surrogate=constant_slope)
        )
        return torch.cat([*spy.batches, result.adversarial])

    def constant_slope(images):
        return brightness(images) * 0

    first, other = queries_and_result(1), queries_and_result(2)
    assert torch.equal(first, queries_and_result(1))
    draws_nothing = attack in ("signhunter-linf", "signhunter-l2", "rays", "transfer-momentum")
    draws_nothing |= KINDS[attack].surrogate in ("copy", "victim")
    assert torch.equal(first, other) == draws_nothing


@pytest.mark.parametrize("attack", WHITE_BOXES)
@pytest.mark.parametrize("model", [constant, coin, lambda images: brightness(images.round())])
def test_a_white_box_without_gradients_is_refused_and_not_passed_as_robust(attack, model):
    with pytest.raises(DiscoError, match="needs the model's gradients"):
        evaluate(model, grey(0.4), [0], **options(attack))


@every_black_box
@pytest.mark.parametrize(
    ("model", "low", "high"),
    [(constant, 1, 1), (coin, 0.35, 0.65), (lambda images: torch.full((len(images), 2), torch.nan), 0, 0)],
    ids=["constant", "coin", "nan"],
)
def test_it_ends_cleanly_on_degenerate_models_and_a_batch_of_one(attack, model, low, high):
    result = evaluate(model, grey(0.5), [0], queries=24, draws=200, **options(attack))
    assert low <= result.robust_accuracy <= high and result.queries.max() <= 24
    assert_in_ball(attack, result.adversarial, grey(0.5))


@every_black_box
@pytest.mark.parametrize("is_random", [False, True])
def test_a_model_that_gives_nan_off_the_clean_image_is_broken(attack, is_random):
    def brittle(images):
        return constant(images) / (images == 0.5).flatten(1).all(1, keepdim=True) * 0

    settings = options(
        attack,
        queries=24,
        is_random=is_random,
        strategy="denoise",
        epsilon={"rays": 0.6}.get(attack, RADII[KINDS[attack].norm]),
    )
    result = evaluate(brittle, grey(0.5, 0.5), [0, 0], **settings)
    assert result.clean_accuracy == 1 and result.robust_accuracy == 0


@every_attack
def test_inputs_that_are_already_wrong_cost_nothing(attack):
    for images in (grey(0.9, 0.1), grey(0.9)):
        result = evaluate(brightness, images, zeros(len(images)), queries=12, **options(attack))
        assert result.scores.tolist() == [0, 1][: len(images)] and result.queries[0] == 0
        assert torch.equal(result.adversarial[0], images[0])


@every_attack
def test_with_quantize_every_query_and_result_has_8_bits(attack):
    images = torch.randint(256, (2, 3, 6, 6)) / 255 * torch.tensor([1.0, 0.0])[:, None, None, None]
    spy = Spy(Linear((3, 6, 6), slack=0.9))
    (outcome,) = attack_directly(spy, images, queries=13 if attack == "pbo" else 60, quantize=True, **options(attack))
    sent = torch.cat([*spy.batches, outcome.adversarial])
    assert torch.equal(sent, (sent * 255).round().byte() / 255)
    assert_in_ball(attack, outcome.adversarial, images)


@every_attack
@pytest.mark.parametrize("quantize", [False, True])
def test_it_breaks_a_linear_model_near_the_least_distance_and_not_by_luck(attack, quantize):
    shape, norm = (3, 12, 16), KINDS[attack].norm
    model = Linear(shape, slack={"sparse-rs": 3.0, "spaevo": 1.2}.get(attack, 0.6))
    # In multiples of the least distance.
    slack = {"square-l2": 2.4, "nes-linf": 2.4, "spaevo": 2.4}.get(attack, 1.7)
    radius = round(slack * model.least(norm)) if norm == "l0" else slack * model.least(norm)
    images, settings = grey(*[128 / 255] * 4, shape=shape), {"attack": attack, "epsilon": radius, "quantize": quantize}
    assert evaluate(model, images, zeros(4), queries=1500, surrogate=model, **settings).robust_accuracy == 0
    if not KINDS[attack].surrogate:
        assert evaluate(model, images, zeros(4), queries=2, **settings).robust_accuracy == 1


@pytest.mark.parametrize(
    "attack", [name for name, kind in KINDS.items() if kind.sees != "labels" and kind.norm != "l0"]
)
@pytest.mark.parametrize("quantize", [False, True])
def test_radii_side_by_side_each_keep_to_their_own_ball_and_use_it(attack, quantize):
    norm, images = KINDS[attack].norm, grey(102 / 255, 51 / 255, 77 / 255)
    radii, spy = [RADII[norm] * factor for factor in (1, 0.5, 1.5)], Spy(brightness)
    settings = options(attack, epsilon=radii, queries=12 if attack == "pbo" else 150, quantize=quantize)
    outcomes = attack_directly(spy, images, marks=[3], **settings)
    assert sum(outcome.queries.sum() for outcome in outcomes) == sum(map(len, spy.batches))
    for radius, outcome in zip(radii, outcomes, strict=True):
        reached = distances(norm, outcome.adversarial - images)
        assert 0.7 * radius < reached.min() and reached.max() <= radius + 1e-5 and outcome.curve.shape == (3, 1)
