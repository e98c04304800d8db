"""What the evolution attacks must do beyond the contract of every attack."""

import pytest
import torch
from torch.nn import functional as F
from toy_models import Linear, Spy, attack_directly, grey

import clip_disco

SHAPE = (3, 64, 64)
COUNT = 4


def weights(rows, columns, channels=3):
    coarse = torch.randn(1, channels, rows, columns, generator=torch.Generator().manual_seed(1)).sign()
    return F.interpolate(coarse, SHAPE[1:])[0].expand(SHAPE) / torch.Size(SHAPE).numel()


def gain(direction, noise=0.1, attack="evolution-linf", slack=2.0, **options):
    """The share of the best possible change of a linear margin that the attack finds, at a radius of 0.05."""

    def pull(images):
        return ((images - 0.5) * direction).sum((1, 2, 3)) / 0.05

    def model(images):
        margins = slack - pull(images) + noise * torch.randn(len(images))
        return F.pad(torch.stack([margins, torch.zeros_like(margins)], dim=1), (0, 6), value=-3.0)

    images = grey(*[128 / 255] * COUNT, shape=SHAPE)
    (outcome,) = attack_directly(Spy(model), images, True, attack=attack, draws=1, **options)
    return float((pull(outcome.adversarial) - pull(images)).mean())


@pytest.mark.parametrize("grid", [(4, 4), (4, 56), (56, 4), (28, 28, 1)], ids=["coarse", "columns", "rows", "grey"])
def test_it_finds_the_shape_that_the_model_is_sensitive_to(monkeypatch, grid):
    direction = weights(*grid)
    raced = gain(direction, noise=0.01)
    monkeypatch.setattr(
        "clip_disco.attacks.evolution._Search.race",
        lambda search, entrants, heat: {entrants[0]: torch.ones(COUNT).bool()},
    )
    assert raced > 1.15 * gain(direction, noise=0.01)


@pytest.mark.parametrize("options", [{}, {"answer": "top-1", "quantize": True}, {"answer": "top-3"}], ids=str)
def test_noise_that_stalls_square_does_not_stall_it(options):
    direction = weights(7, 7)
    assert gain(direction, **options) > 1.5 * gain(direction, attack="square-linf", **options)


def test_labels_alone_guide_it_where_rays_is_lost():
    direction = weights(4, 4)
    found, rays = (gain(direction, attack=attack, slack=0.9) for attack in ("evolution-labels", "rays"))
    assert found > 0.4 and found > 2 * rays


def test_it_goes_on_from_a_transferred_image():
    direction = weights(64, 64)
    poor = direction * torch.where(torch.arange(64) < 16, -1, 1)  # wrong on a quarter of the image

    def surrogate(images):
        return F.pad(-(images * poor).sum((1, 2, 3))[:, None], (0, 7))

    assert gain(direction, attack="transfer", surrogate=surrogate) == pytest.approx(0.5, abs=0.01)
    assert gain(direction, noise=0.01, strategy="transfer-start", surrogate=surrogate, queries=1000) > 0.6


def test_large_steps_hear_through_noise_that_drowns_probes_within_the_radius():
    linear, images = Linear((3, 16, 16), slack=9.0), torch.full((16, 3, 16, 16), 0.5)

    def gain(strategy):
        options = {"attack": "evolution-linf", "epsilon": 0.05, "queries": 300, "draws": 1, "is_random": True}
        noisy = lambda batch: linear(batch) + torch.randn(len(batch), 2)  # noqa: E731
        found = clip_disco.evaluate(noisy, images, [0] * 16, strategy=strategy, **options).adversarial
        assert (found - images).abs().max() <= 0.05 + 1e-6
        return ((found - images) * linear.weights).sum((1, 2, 3)).mean()

    assert gain("large-steps") > 1.3 * gain("plain") > 0
