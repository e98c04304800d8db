import math

import pytest
import timm
import torch
import torchvision
from helpers import adapters, cnns, write_backbone
from test_adapters import TOWERS
from toy_models import Spy, brightness, grey, zeros

from clip_disco import DiscoError
from clip_disco.answers import margin
from clip_disco.calibration import accuracy_drop, calibrate, drawn_margins
from clip_disco.config.recipe import CnnModel
from clip_disco.defences.aaa import Aaa, SineAaa, fit_temperature
from clip_disco.defences.disco import Disco
from clip_disco.defences.external import ExternalModel, ExternalSettings
from clip_disco.defences.noise import CubeNoise, FeatureNoise, InputNoise, RegionVote
from clip_disco.defences.routing import SubsetRouter
from clip_disco.models.cnn import CnnParticles

pytestmark = pytest.mark.usefixtures("no_gradients")


def external(model, images=None):
    return ExternalModel(model, grey(0.5) if images is None else images, ExternalSettings(is_random=False), 4096)


def single(particles):
    return Disco(particles, SubsetRouter(1, 1))


def stage_inputs(classifier, images):
    shapes = []
    answer = classifier.with_hook(images, lambda features: shapes.append(features.shape) or features)
    torch.testing.assert_close(answer, classifier.answers(images, 1)[0])
    return shapes


def test_rnd_adds_fresh_clipped_gaussian_noise():
    spy = Spy(brightness)
    InputNoise(external(spy), 0.1).variant(0).answers(grey(0.5, 1.0), 200)
    middle, white = spy.batches[-1].unflatten(0, (200, 2)).unbind(1)
    assert middle.std(0).mean() == pytest.approx(0.1, abs=0.005) and middle.mean() == pytest.approx(0.5, abs=0.005)
    assert white.max() == 1 and (white == 1).float().mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(("network", "channels"), [("mnist-cnn", [32, 32, 64]), ("resnet18", [64, 64, 128, 256])])
def test_rf_reaches_each_hidden_convolution_or_resnet_stage(network, channels):
    particles = CnnParticles(CnnModel(backbone=network, particles=1), ["a", "b"]).eval()
    assert [shape[1] for shape in stage_inputs(single(particles), torch.rand(2, 3, 32, 32))] == channels


@pytest.mark.parametrize("tower", ["plain", "eva02"])
def test_rf_reaches_every_token_of_every_block(tmp_path, tower):
    particles = adapters(write_backbone(tmp_path, TOWERS[tower]), last_blocks=1).eval()
    shapes = stage_inputs(single(particles), torch.rand(2, 3, 32, 32))
    assert [shape[-2] for shape in shapes] == [17] * len(particles.tower.blocks)


@pytest.mark.parametrize(("name", "stages"), [("test_vit", 6), ("resnet10t", 4), ("test_convnext", 4)])
def test_rf_finds_the_stages_of_a_timm_model_and_leaves_no_hook(name, stages):
    images = torch.rand(1, 3, 160, 160)
    model = external(timm.create_model(name).eval(), images)
    assert len(stage_inputs(model, images)) == stages
    before = model.answers(images, 1)
    assert not torch.equal(*FeatureNoise(model, 0.1).answers(images, 2)) and torch.equal(
        before, model.answers(images, 1)
    )


@pytest.mark.parametrize(
    ("build", "blocks"),
    [
        (
            lambda: timm.models.SwinTransformer(
                32, 2, embed_dim=6, depths=(2, 2, 6, 2), num_heads=(1,) * 4, window_size=2
            ),
            12,
        ),
        (lambda: torchvision.models.SwinTransformer([2, 2], 6, [2, 3], [1, 1], [2, 2]), 5),
        (lambda: torchvision.models.VisionTransformer(32, 8, 3, 1, 8, 8), 3),
        (lambda: torch.nn.Sequential(*(torch.nn.Conv2d(3, 3, 3) for _ in range(3)), torch.nn.Flatten()), 2),
    ],
    ids=["timm swin", "torchvision swin", "torchvision vit", "plain convolutions"],
)
def test_rf_reaches_every_block_and_never_the_image(build, blocks):
    images = torch.rand(1, 3, 32, 32)
    shapes = stage_inputs(external(build().eval(), images), images)
    assert len(shapes) == blocks and images.shape not in shapes


def test_rf_says_that_it_needs_a_module():
    with pytest.raises(DiscoError, match="rf needs a torch module"):
        FeatureNoise(external(brightness), 0.1).answers(grey(0.5), 1)


@pytest.mark.parametrize("kind", [InputNoise, FeatureNoise])
def test_a_variant_has_its_own_draws(kind):
    defence, images = kind(single(cnns().eval()), 0.1), torch.rand(2, 3, 32, 32)
    first, again, other = (defence.variant(seed).answers(images, 2) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other) and not torch.equal(first[0], first[1])


def test_rbc_is_the_majority_of_its_votes():
    # One pixel of 0.45 in a cube of radius 0.25 is right 60% of the time.
    vote = RegionVote(CubeNoise(external(brightness), 0.25), votes=9).variant(0)
    majority = sum(math.comb(9, right) * 0.6**right * 0.4 ** (9 - right) for right in range(5, 10))
    assert vote.accuracy(grey(*[0.45] * 100, shape=(1, 1, 1)), zeros(100), 50).mean() == pytest.approx(
        majority, abs=0.02
    )
    shares = vote(grey(0.1, 0.9, *[0.45] * 200, shape=(1, 1, 1))).exp()
    assert shares[:2].argmax(1).tolist() == [0, 1] and shares[:2].amax(1).tolist() == [1, 1]
    assert shares[2:, 0].mean() == pytest.approx(0.6, abs=0.03)


@pytest.mark.parametrize("is_sine", [False, True])
def test_aaa_shows_the_misleading_gap_and_keeps_the_label(is_sine):
    gaps = torch.linspace(0.01, 17.99, 200)
    logits = torch.cat([torch.stack([torch.zeros(200), gaps], dim=1), torch.full((200, 8), -25.0)], dim=1)
    bent = (SineAaa if is_sine else Aaa)(external(brightness)).bend(logits)
    centres = (gaps // 6 + 0.5) * 6
    wanted = gaps - 4.2 * torch.sin(2 * math.pi * (gaps - centres) / 6) if is_sine else 2 * centres - gaps
    assert (bent.argmax(1) == 1).all()
    # At smaller gaps, keeping the top probability outweighs the bending.
    assert (margin(bent, bent.argmax(1)) - wanted)[(wanted > 3) & (gaps > 2)].abs().max() < 0.2


def test_the_temperature_undoes_overconfidence():
    logits = torch.randn(20_000, 5) * 2
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert fit_temperature(2.5 * logits, labels) == pytest.approx(2.5, rel=0.1)


@pytest.mark.parametrize("answer", [1e-3, 0.02, 0.03, 0.7])
def test_calibration_finds_the_highest_level_within_the_drop(answer):
    found = calibrate(lambda level: 0.01 * (level / answer) ** 2, 0.01, start=0.02, least=1e-4, most=1.0)
    assert answer / 1.1 <= found.level <= answer and found.drop == 0.01 * (found.level / answer) ** 2


def test_the_smoothed_drop_is_as_true_as_a_count_and_steadier():
    clean = 2 + 3 * torch.randn(300, 1, 500, dtype=torch.float64)
    noisy = clean + torch.randn(300, 4, 500)
    smoothed = torch.tensor([accuracy_drop(*pair) for pair in zip(clean, noisy, strict=True)])
    counted = (clean > 0).double().mean((1, 2)) - (noisy > 0).double().mean((1, 2))
    assert smoothed.mean() == pytest.approx(float(counted.mean()), rel=0.15) and smoothed.std() < 0.6 * counted.std()
    labels_only = (
        drawn_margins(lambda n, row=row: torch.tensor([row]), zeros(4), 1) for row in ([0, 0, 0, 1], [0, 1, 1, 1])
    )
    assert accuracy_drop(*labels_only) == 0.5


def test_calibration_stops_at_its_limits():
    assert calibrate(lambda level: 0.0, 0.01, 0.02, 1e-4, 1.0).level == 1
    assert calibrate(lambda level: 0.5 if level else 0.002, 0.01, 0.02, 1e-4, 1.0).level == 0
