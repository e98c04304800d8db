import pytest
import torch
from helpers import RECIPE, adapters, cnn_overrides, events, refusal
from torch.testing import assert_close

import clip_disco
from clip_disco import DiscoError
from clip_disco.defences.routing import GatedRouter, SubsetRouter
from clip_disco.models.gates import fixed_gates


def layer_gates(router, images=4000, tokens=3, rank=2):
    gates = router.gates(1, images, lambda *shape: torch.rand(1, images, *shape))
    return [gates.weights(tokens, rank, torch.float32)[0].unflatten(-1, (5, rank)) for _ in range(2)]


def test_each_layer_activates_its_own_subset_and_each_token_its_own_weights():
    first, second = layer_gates(GatedRouter(5, 2, spread=3.0))
    active = first.ne(0).any(3).any(1)
    assert (active.sum(1) == 2).all() and len(active.unique(dim=0)) == 10
    assert (active == second.ne(0).any(3).any(1)).all(1).float().mean() == pytest.approx(0.1, abs=0.03)
    assert len(first[0].unique()) == 1 + 2 * 3 * 2


@pytest.mark.parametrize("replacement", [False, True])
def test_the_mean_gate_is_the_plain_blend(replacement):
    gates, _ = layer_gates(GatedRouter(5, 2, 3.0, replacement))
    assert_close(gates.mean((0, 1, 3)), torch.full((5,), 0.2), atol=0.02, rtol=0)


def test_all_adapters_without_spread_answer_as_their_blend(backbone, no_gradients):
    particles, images, router = adapters(backbone).eval(), torch.rand(2, 3, 32, 32), GatedRouter(3, 3, 0.0)
    blend = particles.gated_logits(images, fixed_gates(torch.full((1, 2, 3), 1 / 3)))
    assert_close(router.answers(particles, images, 70, "fp32"), blend.expand(70, -1, -1))
    assert not router.is_random


def test_its_noise_has_far_more_directions_than_a_subsets(backbone, no_gradients):
    particles, image = adapters(backbone, classes=40).eval(), torch.rand(1, 3, 32, 32)

    def rank(router):
        answers = router.answers(particles, image, 100, "fp32")[:, 0]
        return torch.linalg.matrix_rank(answers - answers.mean(0), rtol=0.01)

    assert rank(SubsetRouter(3, 2)) == 2 and rank(GatedRouter(3, 2, 2.0)) > 15


def test_an_answer_takes_one_pass_and_a_fresh_draw(gated_set):
    model, rows = clip_disco.load(gated_set), []
    model.particles.tower.blocks[-1].ln_2.register_forward_hook(
        lambda _, inputs, out: rows.append(out.shape[:2].numel())
    )
    images = torch.rand(1, 3, 32, 32).expand(50, -1, -1, -1)
    assert len(model(images).unique(dim=0)) == 50 == sum(rows)
    torch.manual_seed(0)
    first = model(images)
    torch.manual_seed(0)
    assert not torch.equal(first, model(images))
    assert torch.equal(*(clip_disco.load(gated_set, seed=3)(images) for _ in range(2)))


def test_the_particles_are_those_of_the_papers_router(gated_set):
    assert events(gated_set, "test")[0]["accuracy"] > 0.9
    images = torch.rand(20, 3, 32, 32)
    as_subset = clip_disco.load(gated_set, router={"policy": "subset", "size": 4})
    assert_close(as_subset(images), clip_disco.load(gated_set).particle_logits(images).mean(0))


def test_cnns_are_refused(cnn_set, colours, capsys):
    with pytest.raises(DiscoError, match="CNNs"):
        clip_disco.load(cnn_set, router={"policy": "gated"})
    assert "CNNs need" in refusal(capsys, "finetune", RECIPE, *cnn_overrides(colours), "router.policy=gated")
