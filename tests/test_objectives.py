import math
from itertools import combinations

import numpy as np
import pytest
import torch
from helpers import adapters, cnns
from scipy.special import log_softmax, softmax
from scipy.stats import entropy
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from clip_disco.config.recipe import SvgdSettings, TrainSettings
from clip_disco.training.objectives import Objective, log_volume, mutual_information
from clip_disco.training.svgd import apply_svgd

OBJECTIVES = ["svgd+", "svgd", "ensemble", "divdis", "divreg", "adp"]


class FixedLogits(torch.nn.Module):
    def __init__(self, logits):
        super().__init__()
        self.logits, self.count = torch.tensor(logits, dtype=torch.float32), len(logits)

    def all_logits(self, images, precision, hooks):
        return self.logits


class LinearParticles(torch.nn.Module):
    """The gradient of a top logit is that class's row of the weights."""

    def __init__(self, weights):
        super().__init__()
        self.weights, self.count = torch.tensor(weights), len(weights)

    def all_logits(self, images, precision, hooks):
        return hooks.last_stage(images.expand(self.count, -1, -1)) @ self.weights.mT


LOGITS = np.random.default_rng(0).normal(size=(3, 6, 5)) * 2
LABELS = np.array([0, 1, 2, 3, 4, 0])


def loss(objective, sampled=0, **settings):
    module = Objective(FixedLogits(LOGITS), TrainSettings(objective=objective, **settings), "fp32")
    return pytest.approx(module(None, torch.tensor(LABELS), sampled).item(), rel=1e-5)


def cross_entropy(logits, labels=LABELS):
    return -np.mean([log_softmax(row)[label] for row, label in zip(logits, labels, strict=True)])


EACH = [cross_entropy(logits) for logits in LOGITS]


def test_svgd_objectives_and_the_plain_ensemble():
    together = cross_entropy(LOGITS.mean(0))
    assert loss("svgd") == together
    assert loss("svgd+") == together + np.mean(EACH)
    assert loss("svgd+", sampled=2, svgd={"sample_loss": "sampled"}) == together + EACH[2]
    assert loss("ensemble") == np.mean(EACH)


def test_divdis_adds_the_mean_mutual_information_of_pairs():
    shared = []
    for first, second in combinations(softmax(LOGITS, axis=-1), 2):
        joint = np.mean([np.outer(a, b) for a, b in zip(first, second, strict=True)], axis=0)
        shared.append(entropy(joint.sum(0)) + entropy(joint.sum(1)) - entropy(joint.ravel()))
    assert loss("divdis", divdis={"weight": 3}) == np.mean(EACH) + 3 * np.mean(shared)


def test_mutual_information_of_copies_and_of_independent_particles():
    coin, other = (200 * torch.eye(2)[answers] for answers in ([0, 0, 1, 1], [0, 1, 0, 1]))
    assert mutual_information(torch.stack([coin, coin])) == pytest.approx(math.log(2))
    assert mutual_information(torch.stack([coin, other])) == pytest.approx(0, abs=1e-6)


def test_divdis_has_a_finite_gradient_with_1000_confident_classes():
    logits = (100 * torch.randn(5, 8, 1000)).requires_grad_()
    mutual_information(logits).backward()
    assert logits.grad.isfinite().all() and logits.grad.any()


def test_adp_rewards_entropy_and_volume():
    probabilities, volumes = softmax(LOGITS, axis=-1), []
    for image, label in enumerate(LABELS):
        rows = np.delete(probabilities[:, image], label, axis=1)
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        volumes.append(np.log(np.linalg.det(rows @ rows.T + 1e-6 * np.eye(3))))
    assert loss("adp") == (sum(EACH) - 2 * entropy(probabilities.mean(0), axis=1).mean() - 0.5 * np.mean(volumes)) / 3


def test_adp_with_more_particles_than_wrong_classes():
    # Four particles, each sure of one of two wrong classes: two on each axis, so the volume is 2 * 2.
    sure = torch.tensor([[900.0, 400, 0], [900, 400, 0], [900, 0, 400], [900, 0, 400]])[:, None]
    assert log_volume(sure, torch.tensor([0])) == pytest.approx(math.log(4), abs=1e-5)
    logits = torch.randn(10, 4, 10, requires_grad=True)
    log_volume(logits, torch.arange(4)).backward()
    assert logits.grad.isfinite().all() and logits.grad.any()


def test_divreg_adds_the_squared_cosine_of_top_logit_gradients():
    # The top rows are (2, 0), (1, 1) and (0, 3): squared cosines of 1/2, 0 and 1/2.
    weights = [[[2.0, 0.0], [0.0, 0.0]], [[0.0, 0.0], [1.0, 1.0]], [[0.0, 3.0], [1.0, 0.0]]]
    module = Objective(LinearParticles(weights), TrainSettings(objective="divreg", divreg={"weight": 6}), "fp32")
    expected = np.mean([cross_entropy([logits], [0]) for logits in ([2, 0], [0, 2], [3, 1])]) + 6 / 3
    assert module(torch.ones(1, 2), torch.tensor([0]), 0).item() == pytest.approx(expected)


@pytest.mark.parametrize("last_blocks", [1, 2])
def test_divreg_moves_adapters_under_a_frozen_head(backbone, last_blocks):
    particles, images = adapters(backbone, last_blocks=last_blocks), torch.rand(4, 3, 32, 32)
    found = []
    for weight in (0, 10):
        module = Objective(particles, TrainSettings(objective="divreg", divreg={"weight": weight}), "fp32")
        found.append(torch.autograd.grad(module(images, torch.arange(4), 0), list(particles.adapters.parameters())))
    assert all(not torch.allclose(without, with_it) for without, with_it in zip(*found, strict=True))


class PeakMemory(TorchDispatchMode):
    """The most bytes held at once by tensors made inside the block."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.live = {storage: size for storage, size in self.live.items() if not storage.expired()}
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_mkldnn:  # packed weights show no storage
                self.live[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("family", ["adapters", "cnns"])
def test_training_memory_grows_no_faster_than_k(backbone, family, objective):
    def peak(count):
        particles = adapters(backbone, count, classes=300) if family == "adapters" else cnns(count, classes=300)
        module = Objective(particles, TrainSettings(objective=objective), "fp32")
        with PeakMemory() as memory:
            module(torch.rand(4, 3, 32, 32), torch.arange(4), 0).backward()
            apply_svgd(particles, SvgdSettings(mix_gradients=True))
        return memory.peak

    small, medium, large = peak(2), peak(4), peak(8)
    # Linear growth adds twice as much from 4 to 8 as from 2 to 4. Quadratic growth adds four times as much.
    assert 0 < large - medium < 2.3 * (medium - small)
