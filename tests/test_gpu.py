"""What only a GPU does: CUDA graphs, padded batches, and cuDNN's rounding. The other tests use one too."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import adapters, attack, clip_overrides, cnn_overrides, cnns, events, finetune
from torch.testing import assert_close

import clip_disco
from clip_disco.defences.routing import GatedRouter, SubsetRouter
from clip_disco.models.kernels import cuda_graphs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ROUNDS = cuda_graphs.EAGER_RUNS + 3


@pytest.fixture(params=["adapters", "cnns"])
def particles(request, backbone):
    return (adapters(backbone, count=10) if request.param == "adapters" else cnns(count=10)).eval()


@pytest.mark.parametrize(("precision", "error"), [("fp32", 2e-5), ("bf16", 0.05)])
def test_replayed_answers_equal_the_cpus(particles, precision, error, no_gradients):
    on_gpu, router, pairs = copy.deepcopy(particles).cuda(), SubsetRouter(10, 3, seed=0), []
    for size in [1, 5, 6, 37] * ROUNDS:
        images, members = torch.rand(size, 3, 32, 32), router.draw(size)
        pairs.append((on_gpu(images.cuda(), members, precision), particles(images, members)))
        pairs.append((on_gpu.all_logits(images.cuda(), precision), particles.all_logits(images)))
    for found, expected in pairs:  # afterwards, so that an answer that a later replay overwrote would show
        assert (found.cpu() - expected).norm() < error * expected.norm()


def test_threads_get_their_own_answers(particles):
    batches = torch.rand(40, 4, 3, 32, 32)
    expected = [particles.requires_grad_(False).all_logits(images) for images in batches]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(particles.cuda().all_logits, batches.cuda()))
    assert_close(torch.stack(found).cpu(), torch.stack(expected), atol=1e-4, rtol=0)


def test_replayed_gates_are_fresh_and_follow_the_seed(backbone, no_gradients):
    particles, images = adapters(backbone).eval().cuda(), torch.rand(5, 3, 32, 32).cuda()

    def answers():
        router = GatedRouter(3, 2, 3.0, seed=0)
        return torch.cat([router.answers(particles, images, 1, "fp32") for _ in range(ROUNDS)])

    partly_eager, replayed = answers(), answers()
    assert_close(replayed, partly_eager, atol=1e-4, rtol=0)
    assert torch.pdist(replayed.flatten(1)).min() > 0.01


@pytest.mark.parametrize("kind", ["adapters", "cnns"])
@pytest.mark.parametrize("objective", ["svgd+", "divdis", "divreg", "adp"])
def test_replayed_training_equals_eager_training(tmp_path, monkeypatch, backbone, colours, kind, objective):
    keys = clip_overrides(backbone, colours) if kind == "adapters" else cnn_overrides(colours)
    keys += [f"train.objective={objective}", "train.svgd.sample_loss=sampled", "train.precision=fp32", "train.epochs=4"]
    keys += ["train.accumulation=2", "train.validate_every=5", "data.augment.shift=0.1", "train.lr=1e-3"]
    replayed = events(finetune(tmp_path / "replayed", *keys), "step")
    monkeypatch.setattr(cuda_graphs, "EAGER_RUNS", 10**6)
    eager = events(finetune(tmp_path / "eager", *keys), "step")
    assert [step["loss"] for step in replayed] == pytest.approx([step["loss"] for step in eager], rel=0.02, abs=0.01)


def test_an_outside_model_is_attacked_in_full_fp32_and_the_setting_comes_back():
    seen = set()

    def model(images):
        seen.add(torch.backends.cudnn.allow_tf32)
        return images.flatten(1)[:, :2]

    clip_disco.evaluate(model, torch.ones(1, 1, 4, 4).cuda(), [0], queries=5, is_random=False)
    assert False in seen and torch.backends.cudnn.allow_tf32


def test_radii_that_run_side_by_side_get_their_own_rows(tmp_path, cnn_set):
    rows = attack(cnn_set, tmp_path, "defences=single", "epsilons=[0.001, 0.9]", "queries=200")["rows"]
    assert [(row["epsilon"], row["robust_accuracy"]) for row in rows] == [(0.001, 1), (0.9, 0)]
