import pytest
import torch
from helpers import adapters
from toy_models import Linear, Spy, attack_directly, brightness, coin, constant, grey, zeros

import clip_disco
from clip_disco import DiscoError, evaluate
from clip_disco.attacks.base import ATTACKS
from clip_disco.attacks.chunks import chunk_bounds
from clip_disco.attacks.oracle import WRONG_ANSWERS_TO_STOP, BudgetExceeded
from clip_disco.attacks.settings import AttackSettings
from clip_disco.attacks.square import square_side
from clip_disco.defences.disco import Disco
from clip_disco.defences.routing import SubsetRouter
from clip_disco.evaluation.precision import query_precision
from clip_disco.intervals import accuracy_estimate


def test_the_oracles_count_equals_the_rows_that_a_spy_saw():
    levels = [0.1, 0.3, 0.48]
    spy = Spy(brightness)
    (outcome,) = attack_directly(spy, grey(*levels), queries=300)
    seen = torch.cat(spy.batches).flatten(1).mean(1)
    assert outcome.queries.tolist() == [int(((seen - level).abs() < 0.051).sum()) for level in levels]
    assert outcome.queries.sum() == len(seen)
    assert outcome.queries[0] == 300 and 1 < outcome.queries[2] < 300


def test_the_oracle_refuses_to_go_over_budget(monkeypatch):
    def greedy(attack, oracle, rng):
        oracle.slopes(torch.tensor([1, 1]), grey(0.1, 0.1), grey(0.1, 0.1))

    monkeypatch.setattr(ATTACKS["square-linf"], "run", greedy)
    spy = Spy(brightness)
    with pytest.raises(BudgetExceeded):
        attack_directly(spy, grey(0.1, 0.1), queries=3)
    assert not spy.batches


@pytest.mark.parametrize("shape", [(3, 4, 4), (1, 5, 11), (1, 1, 1)])
def test_square_breaks_just_the_images_that_can_be_broken(shape):
    images = grey(0.46, 0.47, 0.44, 0.01, 0.6, shape=shape)
    result = evaluate(brightness, images, zeros(5), epsilon=0.05, queries=1500, batch_size=3)
    assert result.scores.tolist() == [0, 0, 1, 1, 0]
    assert (result.robust_accuracy, result.clean_accuracy) == (0.4, 0.8)
    assert result.queries[2:].tolist() == [1500, 1500, 0]
    # Every pixel reaches its best corner, those in the last row and column too.
    torch.testing.assert_close(result.adversarial[2], images[2] + 0.05)


def test_square_starts_from_stripes_and_wastes_no_query():
    spy = Spy(constant)
    images = torch.rand(4, 1, 20, 30).round()  # at the limits, half of all signs change nothing
    attack_directly(spy, images, queries=200)
    start, *proposals = spy.batches
    stripes = (start - images).sign() + 1 - 2 * (start == images) * (1 - images)
    assert (stripes > 0).eq((stripes > 0)[:, :, :1]).all()
    for step, proposal in enumerate(proposals):
        changed = (proposal != start).flatten(1).sum(1)
        assert (changed >= 1).all() and (changed <= square_side(0.8, step, 200, 20, 30) ** 2).all()
        assert (proposal - images).abs().max() <= 0.05 + 1e-6


def test_the_square_shrinks_on_the_papers_schedule():
    assert [square_side(0.05, step, 10_000, 224, 224) for step in (0, 10, 11, 51, 8001)] == [50, 50, 35, 25, 2]
    assert square_side(0.05, 1, 500, 224, 224) == 35


def test_a_lucky_wrong_answer_does_not_stop_the_attack():
    def noisy(images):
        return brightness(images) + 0.01 * torch.randn(len(images), 2)

    result = evaluate(noisy, grey(*[0.49] * 8), zeros(8), epsilon=0.3, queries=600, draws=200, square={"start_area": 1})
    assert (result.queries >= WRONG_ANSWERS_TO_STOP).all() and (result.queries < 600).any()
    assert 0.6 < result.clean_accuracy < 0.95 and result.robust_accuracy < 0.01
    assert evaluate(coin, grey(0.5), zeros(1), queries=300).queries.tolist() == [300]


def test_a_model_that_is_random_only_near_its_boundary_is_not_flattered():
    def dithered(images):
        logits = brightness(images)
        return logits + (logits[:, :1].abs() < 0.05) * 0.05 * torch.randn(len(images), 2)

    options = {"epsilon": 0.4, "queries": 400, "square": {"start_area": 0.3}}
    result = evaluate(dithered, grey(*[0.25] * 16), zeros(16), **options)
    assert (result.queries >= WRONG_ANSWERS_TO_STOP).all()


@pytest.mark.parametrize("output", ["probabilities", "logits"])
def test_probabilities_are_attacked_as_their_logits_declared_or_not(output):
    images, weights = torch.rand(6, 3, 8, 8), torch.randn(192, 10).double()
    labels = (images.flatten(1).double() @ weights).argmax(1)
    logits = evaluate(lambda x: x.flatten(1).double() @ weights, images, labels, queries=60)
    chances = evaluate(
        lambda x: (x.flatten(1).double() @ weights).softmax(1), images, labels, queries=60, output=output
    )
    assert torch.equal(logits.adversarial, chances.adversarial)


def test_a_seed_repeats_the_attack_and_a_model_cannot_alter_it():
    def in_place(images):
        return brightness(images.mul_(2) / 2)

    images = grey(0.3, 0.4)
    first, again, other = (
        evaluate(model, images, zeros(2), queries=20, seed=seed).adversarial
        for model, seed in ((brightness, 1), (in_place, 1), (brightness, 2))
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(images, grey(0.3, 0.4))


@pytest.mark.parametrize(
    ("attack", "epsilon", "change"),
    [
        ("square-linf", 0.05, 0.06),
        ("square-linf", 0.05, -0.02),
        ("square-linf", 0.05, torch.nan),
        ("square-l2", 0.1, 0.01),
        ("sparse-rs", 63, 1e-4),
    ],
)
def test_the_harness_distrusts_the_attack(monkeypatch, attack, epsilon, change):
    monkeypatch.setattr(ATTACKS[attack], "run", lambda attack, oracle, rng: oracle.best.add_(change))
    with pytest.raises(RuntimeError, match="outside"):
        evaluate(brightness, grey(0.01), zeros(1), attack=attack, epsilon=epsilon)


def test_chunks_halve_until_they_are_single_values_or_too_small():
    assert chunk_bounds(5, 0.0, 99).tolist() == [
        [0, 5],
        [0, 3],
        [3, 6],
        [0, 2],
        [2, 4],
        [4, 6],
        *([n, n + 1] for n in range(5)),
    ]
    assert len(chunk_bounds(1024, 0.25, 99)) == 7 == len(chunk_bounds(1024, 0.0, 5))


@pytest.mark.parametrize(
    ("attack", "radii"), [("hopskipjump", [0.5, 1.2, 3]), ("rays", [0.01, 0.05, 0.2]), ("spaevo", [1, 12, 30])]
)
def test_one_run_of_a_label_attack_serves_every_radius(monkeypatch, attack, radii):
    def checked(attack, oracle, rng, run=ATTACKS[attack].run):
        assert not hasattr(oracle, "climb") and oracle._answers(oracle.everyone, oracle.clean, 1).dtype == torch.long
        run(attack, oracle, rng)

    monkeypatch.setattr(ATTACKS[attack], "run", checked)
    images, spy = grey(0.5, 0.5, shape=(3, 12, 16)), Spy(Linear((3, 12, 16), slack=0.6))
    outcomes = attack_directly(spy, images, attack=attack, epsilon=radii, queries=900)
    assert [outcome.scores.tolist() for outcome in outcomes] == [[1, 1], [0, 0], [0, 0]]
    assert torch.equal(outcomes[0].adversarial, images) and sum(map(len, spy.batches)) == 2 + outcomes[0].queries.sum()
    assert (outcomes[2].queries < outcomes[1].queries).all() and (outcomes[1].queries < outcomes[0].queries).all()


@pytest.mark.parametrize(("attack", "epsilon"), [("hopskipjump", 2.5), ("rays", 0.1), ("spaevo", 60)])
def test_a_label_attack_on_a_random_model_does_not_end_on_the_boundary(attack, epsilon):
    model = Linear((3, 12, 16), slack=0.6)

    def labels(images):
        return (model(images) + 0.02 * torch.randn(len(images), 2)).argmax(1)

    options = {"attack": attack, "epsilon": epsilon, "output": "labels", "is_random": True, "strategy": "large-steps"}
    assert evaluate(labels, grey(*[0.5] * 64, shape=(3, 12, 16)), zeros(64), **options).robust_accuracy < 0.15


def test_hopskipjump_finds_a_start_where_all_fine_noise_has_the_images_class():
    result = evaluate(lambda images: brightness(images - 0.2), grey(0.6), [0], attack="hopskipjump", epsilon=2.5)
    assert result.robust_accuracy == 0


def test_the_curve_scores_what_the_attack_held_at_each_mark():
    spy, marks = Spy(brightness), [1, 30, 100, 300]
    (outcome,) = attack_directly(spy, grey(0.46, 0.47, 0.48, 0.49, 0.2), queries=400, marks=marks)
    broken_by_mark = (outcome.queries[:, None] <= torch.tensor(marks)) & (outcome.scores[:, None] == 0)
    assert torch.equal(outcome.curve == 0, broken_by_mark) and len(outcome.curve.mean(0).unique()) > 2


def test_pbo_learns_to_distrust_a_misleading_surrogate():
    model = Linear((1, 4, 4), slack=0.3)
    options = {"attack": "pbo", "epsilon": 1.3 * model.least("linf"), "queries": 80, "pbo": {"starts": 4, "steps": 40}}
    images = grey(0.5, 0.5, shape=(1, 4, 4))
    helped = evaluate(model, images, zeros(2), surrogate=model, **options)
    misled = evaluate(model, images, zeros(2), surrogate=Linear((1, 4, 4), 0.3).rolled(), **options)
    assert (
        helped.robust_accuracy == misled.robust_accuracy == 0
        and helped.queries.max() == 1
        and misled.queries.min() > 10
    )


def test_half_precision_scores_are_pointed_out(caplog):
    evaluate(lambda images: brightness(images).bfloat16(), grey(0.1), [0], queries=2)
    assert "half-precision" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": grey(255.0)}, r"\[0, 1\]"),
        ({"images": grey(0.1).byte()}, "floats"),
        ({"labels": [0, 1]}, "one whole-number label"),
        ({"labels": [2]}, "2 classes"),
        ({"attack": "square"}, "attack: "),
        ({"epsilon": 8}, "epsilon: "),
        ({"attack": "square-l2"}, "epsilon: must be set"),
        ({"attack": "sparse-rs", "epsilon": 0.05}, "whole number of pixels"),
        ({"attack": "pbo"}, "needs a surrogate"),
        ({"answer": "label"}, "needs scores"),
        ({"output": "labels", "attack": "rays"}, "whole numbers"),
        ({"strategy": "eot", "queries": 5}, "eot.samples is 10"),
        ({"strategy": "match+denoise"}, "do not combine"),
        ({"querys": 5}, "querys: unknown key"),
        ({"model": lambda images: brightness(images).argmax(1)}, "classes] scores"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(DiscoError, match=message):
        evaluate(**{"model": brightness, "images": grey(0.1), "labels": [0]} | change)


def test_a_set_is_scored_in_fp32_as_many_fresh_answers_would_score_it(clip_set):
    images = torch.rand(12, 3, 1, 1).expand(-1, -1, 32, 32)
    model = clip_disco.load(clip_set, seed=0)
    labels = model.particle_logits(images).mean(0).argmax(1)
    result = evaluate(clip_disco.load(clip_set, precision="bf16", seed=0), images, labels, epsilon=0.1, queries=40)
    assert ((result.scores > 0) & (result.scores < 1)).any()
    assert torch.equal(result.scores, model.router.expected_accuracy(model.particle_logits(result.adversarial), labels))
    answers = model(result.adversarial.repeat(300, 1, 1, 1)).argmax(1).view(300, -1)
    torch.testing.assert_close((answers == labels).double().mean(0), result.scores, atol=0.1, rtol=0)


def test_rounding_does_not_pass_for_a_defence(clip_set, backbone):
    def precision(model, strategy="plain"):
        settings = AttackSettings(attack="square-linf", epsilon=0.05, strategy=strategy)
        return query_precision(model, settings, "bf16", torch.rand(8, 3, 32, 32), zeros(8))

    model = clip_disco.load(clip_set)
    assert precision(model) == "bf16"
    many_classes = Disco(adapters(backbone, classes=40), SubsetRouter(3, 1))
    # Denoising takes a subset's noise away, and leaves the rounding.
    assert (precision(many_classes), precision(many_classes, "denoise")) == ("bf16", "fp32")
    assert precision(clip_disco.load(clip_set, router={"size": 4})) == "fp32"
    for weight in model.particles.adapters.parameters():
        weight.copy_(weight[:1] + 1e-5 * torch.randn_like(weight))
    assert precision(model) == "fp32"


def test_intervals_equal_textbook_values():
    half, none = accuracy_estimate(torch.arange(10) < 5), accuracy_estimate(torch.zeros(16))
    assert (half.low, half.high) == pytest.approx((0.1871, 0.8129), abs=1e-4)
    assert (none.low, none.high) == pytest.approx((0, 1 - 0.025 ** (1 / 16)))
