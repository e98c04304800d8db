import pytest
import torch
from helpers import ROOT, cnns
from torch.testing import assert_close
from torchvision.models import resnet18

from clip_disco.config.reading import read_settings
from clip_disco.config.recipe import CnnModel, Recipe
from clip_disco.models.cnn import CnnParticles
from clip_disco.models.networks import build_network


@pytest.mark.parametrize(("recipe", "millions"), [("mnist", 0.312), ("cifar10", 14.73), ("stl10", 11.18)])
def test_recipes_build_the_networks_of_the_papers_table_9(recipe, millions):
    model = read_settings(Recipe, ROOT / "recipes" / f"{recipe}.yaml", ["model.particles=1"]).model
    particles = CnnParticles(model, list("0123456789"))
    assert sum(weight.numel() for weight in particles.parameters()) / 1e6 == pytest.approx(millions, rel=2e-3)
    assert particles.all_logits(torch.rand(2, *particles.preprocess.shape)).shape == (1, 2, 10)


def test_resnet18_equals_torchvisions():
    ours, theirs = build_network(CnnModel(backbone="resnet18"), 10), resnet18(num_classes=10)
    ours.load_state_dict(dict(zip(ours.state_dict(), theirs.state_dict().values(), strict=True)))
    images = torch.rand(2, 3, 64, 64)
    assert_close(ours(images), theirs(images))


def test_particles_have_their_own_weights_and_statistics():
    particles = cnns(count=2)
    particles.all_logits(torch.rand(4, 3, 32, 32))
    first, second = (network.state_dict() for network in particles.networks)
    for name in ("early.0.weight", "classifier.weight", "early.1.running_mean"):
        assert not torch.allclose(first[name], second[name])


def test_each_network_sees_only_the_images_that_drew_it():
    particles, images = cnns(count=4).eval(), torch.rand(3, 3, 32, 32)
    each = torch.stack([network(2 * images - 1) for network in particles.networks])
    rows = dict.fromkeys(particles.networks, 0)
    for network in particles.networks:
        network.register_forward_hook(lambda network, inputs, _: rows.update({network: len(inputs[0])}))
    members = torch.tensor([[3, 0, 1], [3, 1, 0]])
    assert_close(particles(images, members), each[members, torch.arange(3)])
    assert list(rows.values()) == [2, 2, 0, 2]
