import math
import statistics
from itertools import combinations

import pytest
import torch
from helpers import adapters, cnns
from torch.testing import assert_close

from clip_disco.config.recipe import SvgdSettings
from clip_disco.training.svgd import apply_svgd, squared_distances


def position(particles, index):
    """Particle `index` as one vector: every full product B A, or every weight of its network."""
    if hasattr(particles, "networks"):
        return torch.cat([weight.flatten() for weight in particles.networks[index].parameters()]).double()
    loras = [lora for layers in particles.adapters.values() for lora in layers.values()]
    return torch.cat([(lora.scale * lora.lora_B[index] @ lora.lora_A[index]).flatten() for lora in loras]).double()


def own_part(particles, index, tensor_of):
    if hasattr(particles, "networks"):
        parts = [tensor_of(weight) for weight in particles.networks[index].parameters()]
    else:
        parts = [tensor_of(weight)[index] for weight in particles.adapters.parameters()]
    return torch.cat([part.flatten() for part in parts]).double()


def gradients(particles):
    return torch.stack([own_part(particles, index, lambda weight: weight.grad) for index in range(particles.count)])


def trained_weights(particles):
    return [weight for weight in particles.parameters() if weight.requires_grad]


def naive_terms(particles):
    """The kernel, and each particle's gradient of its own row with the others held fixed."""
    count = particles.count
    fixed = [position(particles, index).detach() for index in range(count)]
    bandwidth = statistics.median(float((a - b).norm()) for a, b in combinations(fixed, 2)) ** 2 / math.log(count)
    kernel, pushes = [], []
    for index in range(count):
        own = position(particles, index)
        row = torch.stack([(-(own - other).square().sum() / bandwidth).exp() for other in fixed])
        weights = trained_weights(particles)
        found = dict(zip(weights, torch.autograd.grad(row.sum(), weights, allow_unused=True), strict=True))
        kernel.append(row.detach())
        pushes.append(own_part(particles, index, found.get))
    return torch.stack(kernel), torch.stack(pushes)


@pytest.fixture(params=["adapters", "cnns"])
def particles(request, backbone):
    return adapters(backbone, count=4) if request.param == "adapters" else cnns(count=4)


@pytest.mark.parametrize("mix", [False, True])
def test_the_update_equals_a_naive_autograd_version(particles, mix):
    for weight in trained_weights(particles):
        weight.grad = torch.randn_like(weight)
    kernel, pushes = naive_terms(particles)
    data = kernel @ gradients(particles) if mix else gradients(particles)
    apply_svgd(particles, SvgdSettings(repulsion=1.4, mix_gradients=mix), steps=4)
    assert_close(gradients(particles), data + 0.7 * data.norm() / pushes.norm() * pushes, atol=2e-3, rtol=1e-3)


def test_with_no_data_gradient_every_pair_moves_apart(particles):
    before = squared_distances(particles.gram()).detach()
    optimiser = torch.optim.Adam(trained_weights(particles), lr=1e-3)
    for _ in range(3):
        apply_svgd(particles, SvgdSettings())
        optimiser.step()
        optimiser.zero_grad()
    pairs = ~torch.eye(4, dtype=torch.bool)
    assert (squared_distances(particles.gram())[pairs] > 1.001 * before[pairs]).all()


def test_reordering_the_particles_reorders_the_update(backbone):
    particles, order = adapters(backbone, count=4), [2, 0, 3, 1]
    data = {weight: torch.randn_like(weight) for weight in trained_weights(particles)}
    updates = []
    for rows in (slice(None), order):
        for weight, gradient in data.items():
            weight.data, weight.grad = weight.data[rows], gradient[rows].clone()
        apply_svgd(particles, SvgdSettings(repulsion=1, mix_gradients=True))
        updates.append(gradients(particles))
    assert_close(updates[0][order], updates[1], atol=1e-4, rtol=1e-4)


def test_adapters_at_distance_zero_keep_their_data_gradient(backbone):
    particles = adapters(backbone, trained=False)
    particles.all_logits(torch.rand(2, 3, 32, 32)).square().sum().backward()
    data = gradients(particles)
    apply_svgd(particles, SvgdSettings(repulsion=1))
    assert torch.equal(gradients(particles), data)
