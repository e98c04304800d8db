import pytest
import torch

import clip_disco
from clip_disco import DiscoError, evaluate
from clip_disco.attacks import ATTACKS
from clip_disco.attacks.oracle import WRONG_ANSWERS_TO_STOP, BudgetExceeded, Oracle
from clip_disco.attacks.square import square_side
from clip_disco.config.plan import AttackSettings
from clip_disco.evaluation.victims import SetVictim
from clip_disco.intervals import accuracy_estimate, paired_difference


class Spy:
    def __init__(self, model):
        self.model, self.batches = model, []

    def __call__(self, images):
        self.batches.append(images.clone())
        return self.model(images)


def brightness(images):
    """Class 0 below a mean of 0.5: an image is breakable just when its mean is within epsilon of that."""
    mean = images.flatten(1).mean(1)
    return torch.stack([0.5 - mean, mean - 0.5], dim=1)


def constant(images):
    return torch.tensor([1.0, 0.0]).expand(len(images), 2)


def coin(images):
    return torch.rand(len(images), 2)


def grey(*levels, shape=(3, 8, 8)):
    return torch.tensor(levels)[:, None, None, None].expand(-1, *shape).clone()


def zeros(count):
    return torch.zeros(count, dtype=torch.long)


def attack_directly(model, images, queries, is_random=False, epsilon=0.05):
    oracle = Oracle(model, zeros(len(images)), queries, is_random)
    options = {"queries": queries, "draws": 1, "batch_size": 1, "seed": 0, "square": {}}
    settings = AttackSettings(attack="square-linf", epsilon=epsilon, **options)
    return oracle, ATTACKS["square-linf"](oracle, images, settings, torch.Generator().manual_seed(0))


def test_the_oracles_count_equals_the_rows_that_a_spy_saw():
    levels = [0.1, 0.3, 0.48]
    spy = Spy(brightness)
    oracle, _ = attack_directly(spy, grey(*levels), queries=300)
    seen = torch.cat(spy.batches).flatten(1).mean(1)
    assert oracle.spent.tolist() == [int(((seen - level).abs() < 0.051).sum()) for level in levels]
    assert oracle.spent.sum() == len(seen)
    assert oracle.spent[0] == 300 and 1 < oracle.spent[2] < 300


def test_the_oracle_refuses_to_go_over_budget():
    spy = Spy(brightness)
    oracle = Oracle(spy, zeros(2), budget=2, is_random=False)
    with pytest.raises(BudgetExceeded):
        oracle.margins(torch.tensor([1, 1, 1]), grey(0.1, 0.1, 0.1))
    assert not spy.batches and not oracle.spent.any()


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
        assert (changed >= 1).all() and (changed <= square_side(0.05, step, 200, 20, 30) ** 2).all()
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


@pytest.mark.parametrize(
    ("model", "low", "high"),
    [
        (constant, 1, 1),
        (coin, 0.35, 0.65),
        (lambda images: torch.full((len(images), 2), torch.nan), 0, 0),
        (lambda images: constant(images) / (images.flatten(1).amax(1, keepdim=True) <= 0.5) * 0, 0, 0),
    ],
    ids=["constant", "coin", "nan", "nan when perturbed"],
)
def test_degenerate_models_end_cleanly(model, low, high):
    assert low <= evaluate(model, grey(0.5), [0], queries=50, draws=200).robust_accuracy <= high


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


@pytest.mark.parametrize("change", [0.06, -0.02, torch.nan])
def test_the_harness_distrusts_the_attack(monkeypatch, change):
    monkeypatch.setitem(ATTACKS, "square-linf", lambda oracle, images, settings, generator: images + change)
    with pytest.raises(RuntimeError, match="outside"):
        evaluate(brightness, grey(0.01), zeros(1), epsilon=0.05)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": grey(255.0)}, r"\[0, 1\]"),
        ({"images": grey(0.1).byte()}, "floats"),
        ({"labels": [0, 1]}, "one whole-number label"),
        ({"labels": [2]}, "2 classes"),
        ({"attack": "square"}, "attack: "),
        ({"epsilon": 8}, "epsilon: "),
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


def test_rounding_does_not_pass_for_a_defence(clip_set):
    def precision(model):
        return SetVictim(model, draws=1, scoring_seed=0).choose_precision("bf16", torch.rand(8, 3, 32, 32), zeros(8))

    model = clip_disco.load(clip_set)
    assert precision(model) == "bf16"
    assert precision(clip_disco.load(clip_set, router={"size": 4})) == "fp32"
    for weight in model.particles.adapters.parameters():
        weight.copy_(weight[:1] + 1e-5 * torch.randn_like(weight))
    assert precision(model) == "fp32"


def test_intervals_equal_textbook_values():
    half, none = accuracy_estimate(torch.arange(10) < 5), accuracy_estimate(torch.zeros(16))
    assert (half.low, half.high) == pytest.approx((0.1871, 0.8129), abs=1e-4)
    assert (none.low, none.high) == pytest.approx((0, 1 - 0.025 ** (1 / 16)))
    assert paired_difference(torch.ones(16), torch.ones(16)).high == pytest.approx(none.high)
    gain = paired_difference(torch.tensor([0.1, 0.2, 0.3]), torch.zeros(3))
    assert gain.high == pytest.approx(0.2 + 4.3027 * 0.1 / 3**0.5, abs=1e-4)
