import pytest
import torch
from toy_models import Linear, Spy, attack_directly, grey, zeros

from clip_disco import evaluate
from clip_disco.answers import margin, reveal
from clip_disco.attacks.base import ATTACKS
from clip_disco.attacks.noise_filters import Denoiser, Matcher
from clip_disco.attacks.score_oracle import fill_hidden
from clip_disco.attacks.settings import effective_strategy
from clip_disco.defences.aaa import Aaa
from clip_disco.defences.external import ExternalModel

SHAPE = (3, 12, 16)
IMAGES = grey(*[0.5] * 12, shape=SHAPE)
MODEL = Linear(SHAPE, slack=1.0, classes=30)
OFFSETS = torch.randn(4, 30, generator=torch.Generator().manual_seed(0)) * 0.4
OFFSETS -= OFFSETS.mean(0)


def routed(images):
    """As a subset router's, its noise is one of a few vectors. Its scores keep their order, so a top k is stable."""
    return MODEL(images) - torch.arange(30).sub(1).clamp_min(0) * 3 + OFFSETS[torch.randint(4, (len(images),))]


def white(images):
    return MODEL(images) + 0.1 * torch.randn(len(images), 30)


def progress(model, strategy, attack="square-linf", queries=600, **options):
    """The share of the best possible change of margin that the attack found."""
    epsilon = MODEL.least("linf") / 2
    result = evaluate(
        model, IMAGES, zeros(12), attack=attack, epsilon=epsilon, strategy=strategy, queries=queries, **options
    )
    return float(2 * (1 - margin(MODEL(result.adversarial), zeros(12))).mean())


@pytest.mark.parametrize("answer", ["scores", "top-20"])
@pytest.mark.parametrize("strategy", ["denoise", "match"])
@pytest.mark.parametrize("attack", ["square-linf", "signhunter-linf", "nes-linf"])
def test_removing_the_routing_noise_restores_the_attack(attack, strategy, answer):
    plain, adapted = (progress(routed, name, attack, answer=answer) for name in ("plain", strategy))
    undefended = progress(MODEL, "plain", attack)
    assert adapted > 0.8 * undefended and adapted > 1.3 * plain


@pytest.mark.parametrize("strategy", ["eot-long", "remeasure+large-steps", "eot+large-steps"])
def test_averaging_and_larger_steps_beat_the_plain_attack_on_white_noise(strategy):
    assert progress(white, strategy, queries=1500, large_steps={"share": 0.1}) > 1.2 * progress(
        white, "plain", queries=1500
    )


@pytest.mark.parametrize("rank", [1, 4, 9])
def test_the_noises_rank_is_estimated_from_the_answers(rank):
    directions, indices = torch.randn(rank, 50), torch.arange(3)
    denoiser = Denoiser(images=3, samples=40)
    centre = denoiser.fit(indices, torch.randn(40, 3, rank) @ directions + 1e-4 * torch.randn(40, 3, 50))
    assert denoiser.rank.flatten().tolist() == [rank] * 3 and denoiser.samples == 3 * rank + 4
    left = denoiser.apply(indices, torch.randn(3, rank) @ directions) - centre
    assert left.std(1).max() < 0.01


def test_matching_subtracts_the_offset_of_the_nearest_earlier_answer():
    matcher, indices, step = Matcher(images=1, samples=4), torch.arange(1), 0.01 * torch.randn(30)
    matcher.fit(indices, OFFSETS[:, None])
    left = matcher.apply(indices, (OFFSETS[2] + step)[None]) - step
    assert left.std() < 1e-6


def test_a_top_k_answer_shows_k_log_probabilities_and_nothing_else():
    logits = torch.tensor([[30.0, 1, 2, 0], [0, 3, 3, 1]])
    shown = reveal(logits, "top-2")
    assert shown.isfinite().tolist() == [[True, False, True, False], [False, True, True, False]]
    torch.testing.assert_close(shown, reveal(logits + 7, "top-2"))
    assert margin(fill_hidden(shown), torch.tensor([0, 1])).tolist() == pytest.approx([28, 0])
    assert reveal(logits, "label").tolist() == [0, 1] and reveal(logits, "top-9").isfinite().all()


def test_the_top_probability_alone_guides_an_attack():
    assert progress(lambda images: 20 * MODEL(images), "plain", answer="top-1") > 0.95 * progress(MODEL, "plain")


def test_transfer_start_goes_on_from_the_transferred_image():
    spy, poor = Spy(MODEL), Linear(SHAPE, slack=1.0)
    poor.weights[:, :3] *= -1
    options = {"surrogate": poor, "epsilon": MODEL.least("linf") / 2}
    (transferred,) = attack_directly(spy, IMAGES, attack="transfer", **options)
    assert not spy.batches and not transferred.queries.any()
    (continued,) = attack_directly(spy, IMAGES, strategy="transfer-start", queries=60, **options)
    assert torch.equal(spy.batches[0], transferred.adversarial)
    assert (MODEL(continued.adversarial)[:, 0] < MODEL(transferred.adversarial)[:, 0]).all()


def test_aaa_misleads_the_plain_attack_but_not_the_reversed_one():
    aaa = Aaa(ExternalModel(lambda images: 4 * MODEL(images)[:, :2], IMAGES))

    def robust(strategy):
        options = {"epsilon": 3 * MODEL.least("linf"), "queries": 120, "is_random": False, "strategy": strategy}
        return evaluate(lambda images: aaa.answers(images, 1)[0], IMAGES, zeros(12), **options).robust_accuracy

    assert robust("plain") > robust("reverse") + 0.3


def test_a_strategy_loses_the_parts_that_would_do_nothing():
    assert effective_strategy("denoise+large-steps", ATTACKS["square-linf"], is_random=False) == "large-steps"
    assert effective_strategy("eot+denoise", ATTACKS["rays"], is_random=True) == "eot"
    assert effective_strategy("eot", ATTACKS["transfer"], is_random=True) == "plain"
