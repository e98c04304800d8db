"""Answers come from copies of the weights in a faster form. They must equal the weights' own, and never go stale."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from helpers import adapters
from torch.nn import functional as F
from torch.testing import assert_close

from clip_disco.config.recipe import CnnModel
from clip_disco.hardware import full_fp32
from clip_disco.models.cnn import CnnParticles
from clip_disco.models.kernels import frozen
from clip_disco.models.kernels.cuda_graphs import padded, padded_size
from clip_disco.models.kernels.frozen import FrozenLinear
from clip_disco.models.networks import HalvingPool


def used_cnns(network):
    """With batch-norm statistics and gains that a wrong folding would show."""
    particles = CnnParticles(CnnModel(backbone=network, particles=3), list("abcde"))
    with torch.no_grad():
        for weight in particles.parameters():
            weight.add_(0.2 * torch.randn_like(weight) * (weight.ndim == 1))
        for _ in range(10):
            particles.all_logits(torch.rand(4, 3, 32, 32))
    return particles


@pytest.fixture(params=["adapters", "cnns"])
def particles(request, backbone):
    return (adapters(backbone) if request.param == "adapters" else used_cnns("mnist-cnn")).eval()


@pytest.mark.parametrize("network", ["mnist-cnn", "vgg16", "resnet18"])
def test_folded_networks_answer_and_differentiate_as_the_trained_ones(network):
    particles, images = used_cnns(network).eval().requires_grad_(False), torch.rand(4, 3, 32, 32, requires_grad=True)
    expected = torch.stack([trained(2 * images - 1) for trained in particles.networks])
    members = torch.tensor([[0, 2, 2, 0], [2, 2, 0, 0]])
    assert_close(particles(images, members), expected[members, torch.arange(4)], atol=1e-4, rtol=1e-4)
    found, wanted = (
        torch.autograd.grad(logits.sum(), images)[0] for logits in (particles.all_logits(images), expected)
    )
    assert (found - wanted).norm() < 0.02 * wanted.norm()  # rounding may flip a ReLU
    assert 0 < (particles.all_logits(images, "bf16") - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("way", ["training", "in place", "replaced", "load_own_state", "load_state_dict"])
def test_answers_follow_new_weights(particles, way, no_gradients):
    images, other = torch.rand(2, 3, 32, 32), copy.deepcopy(particles)
    for group in other.weight_groups():
        for weight in group:
            weight.add_(0.05 * torch.randn_like(weight))
    before = particles.all_logits(images)
    if way == "training":
        for weight, new in zip(particles.train().parameters(), other.parameters(), strict=True):
            weight.copy_(new)
        particles.eval()
    elif way == "in place":
        for weight, new in zip(particles.parameters(), other.parameters(), strict=True):
            weight.copy_(new)
    elif way == "replaced":
        for name, new in other.named_parameters():
            owner, _, attribute = name.rpartition(".")
            setattr(particles.get_submodule(owner), attribute, new)
    elif way == "load_own_state":
        particles.load_own_state(other.own_state())
    else:
        particles.load_state_dict(other.state_dict())
    assert torch.equal(particles.all_logits(images), other.all_logits(images))
    assert not torch.allclose(particles.all_logits(images), before)


def test_a_used_model_can_be_copied_and_stores_no_copies(particles, no_gradients):
    images, keys = torch.rand(2, 3, 32, 32), list(particles.state_dict())
    logits = particles.all_logits(images, "bf16")
    for other in (copy.deepcopy(particles), pickle.loads(pickle.dumps(particles))):
        assert torch.equal(other.all_logits(images, "bf16"), logits)
    assert list(particles.state_dict()) == keys


def test_gradients_reach_the_pixels_after_a_pass_in_inference_mode(particles):
    images = torch.rand(2, 3, 32, 32)
    with torch.inference_mode():
        particles.requires_grad_(False).all_logits(images)
    functional = torch.func.grad(lambda pixels: particles.all_logits(pixels).sum())(images)
    assert_close(torch.autograd.grad(particles.all_logits(images.requires_grad_()).sum(), images)[0], functional)
    assert functional.any()


def test_a_frozen_layer_equals_a_plain_one_up_to_second_derivatives():
    weight, bias, inputs = torch.randn(7, 5), torch.randn(7), torch.randn(2, 3, 5, requires_grad=True)
    frozen = FrozenLinear(weight, bias, torch.float32, gain=2.0, bias_gain=3.0)

    def derivatives(layer):
        outputs = layer(inputs)
        (first,) = torch.autograd.grad(outputs.square().sum(), inputs, create_graph=True)
        return outputs, first, torch.autograd.grad(first.square().sum(), inputs)[0]

    def plain(values):
        return F.silu(F.linear(values, 2 * weight, 3 * bias))

    assert_close(derivatives(frozen.with_silu), derivatives(plain), rtol=1e-4, atol=1e-2)
    assert_close(frozen.with_silu(inputs.detach()), plain(inputs))


@pytest.mark.parametrize("product", [None, lambda inputs, *others: torch.zeros_like(inputs)], ids=["gone", "changed"])
def test_the_plain_path_answers_where_a_private_operator_does_not(monkeypatch, product):
    names = ("_is_mkldnn_acl_supported", "_reorder_linear_weight")
    operators = {name: getattr(frozen.ONEDNN, name) for name in names} | (
        {"_linear_pointwise": product} if product else {}
    )
    monkeypatch.setattr(frozen, "ONEDNN", SimpleNamespace(**operators))
    monkeypatch.setattr(frozen, "_packing_works", frozen._packing_works.__wrapped__)
    weight, inputs = torch.randn(7, 5), torch.randn(3, 5)
    assert_close(FrozenLinear(weight, None, torch.float32)(inputs), F.linear(inputs, weight))


@pytest.mark.parametrize("size", [(2, 2), (5, 8), (6, 7)])
def test_the_pool_equals_torchs(size):
    features = torch.randn(2, 3, *size)
    assert torch.equal(HalvingPool()(features), F.max_pool2d(features, 2))


def test_cudnns_rounding_stays_off_until_the_last_of_overlapping_passes_ends():
    first, second = full_fp32(torch.device("cuda")), full_fp32(torch.device("cuda"))
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


def test_batches_pad_to_few_sizes_and_by_under_a_half():
    assert len({padded_size(size) for size in range(1, 513)}) == 18
    for size in range(1, 100):
        values = padded(torch.arange(size))
        assert size <= len(values) == padded_size(size) < 1.5 * size and values[:size].tolist() == list(range(size))
