import copy
import math

import open_clip
import pytest
import torch
from helpers import ALL_TARGETS, TINY_VISION, adapters, write_backbone
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from clip_disco import DiscoError
from clip_disco.config.recipe import AdapterModel
from clip_disco.models.backbone import check_backbone, load_backbone
from clip_disco.models.first_head import zero_shot_head
from clip_disco.models.gates import fixed_gates


def timm_tower(name, pool, **options):
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2}
    return {"timm_model_name": name, "timm_pool": pool, "image_size": 32, "timm_model_kwargs": sizes | options}


TOWERS = {
    "plain": TINY_VISION,
    "clipa": TINY_VISION | {"pool_type": "avg", "no_ln_pre": True, "final_ln_after_pool": True},
    "coca": TINY_VISION | {"attentional_pool": True, "attn_pooler_heads": 2, "output_tokens": True},
    "layer scale, patch dropout": TINY_VISION | {"ls_init_value": 0.5, "patch_dropout": 0.5},
    "custom blocks": TINY_VISION
    | dict.fromkeys(["qk_norm", "scale_heads", "scale_attn_inner", "scale_attn", "scale_fc"], True),
    "ragged patches": TINY_VISION | {"patch_size": 7},
    "siglip": timm_tower("vit_base_patch16_siglip_224", "map"),
    "eva01": timm_tower("eva_giant_patch14_224", "token"),
    "eva02": timm_tower("eva02_base_patch16_clip_224", "token"),
}
MODULES = {
    "c_fc": ["mlp.c_fc", "mlp.fc1", "mlp.fc1_g"],
    "c_fc_1": ["mlp.fc1_x"],
    "c_proj": ["mlp.c_proj", "mlp.fc2"],
    "out": ["attn.out_proj", "attn.proj"],
}


def frozen_weight(block, layer):
    weights = dict(block.named_parameters())
    for module in MODULES.get(layer, [f"attn.{layer}_proj"]):
        if f"{module}.weight" in weights:
            return weights[f"{module}.weight"]
    return weights.get("attn.in_proj_weight", weights.get("attn.qkv.weight")).chunk(3)["qkv".index(layer)]


def logits_of(visual, particles, images):
    embeddings = visual((images - particles.mean) / particles.std)
    embeddings = embeddings[0] if isinstance(embeddings, tuple) else embeddings
    return particles.head.scale * F.normalize(embeddings, dim=-1) @ particles.head.weight.T


@torch.no_grad()
def merged_logits(backbone, particles, coefficients, images):
    """open_clip's own forward pass, on a fresh model with the adapters added into its weights."""
    visual = open_clip.create_model(backbone).eval().visual
    blocks = visual.trunk.blocks if hasattr(visual, "trunk") else visual.transformer.resblocks
    for index, layers in particles.adapters.items():
        for layer, lora in layers.items():
            update = torch.einsum("k,kor,kri->oi", coefficients, lora.lora_B, lora.lora_A)
            frozen_weight(blocks[int(index)], layer).add_(lora.scale * update)
    return logits_of(visual, particles, images)


@pytest.mark.parametrize("targets", [["c_fc", "c_proj"], ["out"]])
@pytest.mark.parametrize("last_blocks", [None, 2])
def test_each_particle_equals_peft_with_the_same_adapter(backbone, targets, last_blocks):
    particles, images = adapters(backbone, targets=targets, last_blocks=last_blocks), torch.rand(4, 3, 32, 32)
    paths = {
        f"transformer.resblocks.{index}.{MODULES[layer][0]}": lora
        for index, layers in particles.adapters.items()
        for layer, lora in layers.items()
    }
    config = LoraConfig(r=2, lora_alpha=16, target_modules=list(paths))
    peft = get_peft_model(open_clip.create_model(backbone).eval().visual, config)
    logits = particles.all_logits(images)
    for particle in range(3):
        for path, lora in paths.items():
            peft.get_submodule(path).lora_A["default"].weight.data = lora.lora_A[particle].detach()
            peft.get_submodule(path).lora_B["default"].weight.data = lora.lora_B[particle].detach()
        assert_close(logits[particle], logits_of(peft, particles, images), atol=1e-4, rtol=0)
    assert (logits[0] - logits[1]).abs().max() > 0.01


@pytest.mark.parametrize("tower", TOWERS)
@pytest.mark.parametrize("training", [False, True])
def test_every_kind_of_vit_equals_open_clip_with_merged_weights(tmp_path, tower, training):
    backbone = write_backbone(tmp_path, TOWERS[tower])
    particles, images = adapters(backbone, targets=ALL_TARGETS, last_blocks=2), torch.rand(4, 3, 32, 32)
    expected = torch.stack([merged_logits(backbone, particles, row, images) for row in torch.eye(3)])
    particles.train(training)
    with torch.set_grad_enabled(training):
        assert_close(particles.all_logits(images), expected, atol=1e-4, rtol=0)
        assert 1e-4 < (particles.all_logits(images, "bf16") - expected).abs().max() < 0.3


@pytest.mark.parametrize("target", ALL_TARGETS)
@torch.no_grad()
def test_each_target_alone_gives_its_own_route_to_each_image(backbone, target):
    particles, images = adapters(backbone, targets=[target], last_blocks=1).eval(), torch.rand(4, 3, 32, 32)
    each = torch.stack([merged_logits(backbone, particles, row, images) for row in torch.eye(3)])
    members = torch.tensor([[0, 2, 1, 1], [2, 2, 0, 1]])
    assert_close(particles(images, members), each[members, torch.arange(4)], atol=1e-4, rtol=0)
    assert (each[0] - each[1]).abs().max() > 1e-3


def test_other_coefficients_blend_the_adapters(backbone):
    particles, images, blend = adapters(backbone), torch.rand(2, 3, 32, 32), torch.tensor([0.5, 0.2, 0.3])
    blended = particles.gated_logits(images, fixed_gates(blend.expand(1, 2, 3)))[0]
    assert_close(blended, merged_logits(backbone, particles, blend, images), atol=1e-4, rtol=0)


@pytest.mark.parametrize("tower", ["plain", "siglip", "eva01", "eva02"])
def test_every_particle_and_target_gets_a_gradient_and_the_backbone_none(tmp_path, tower):
    particles = adapters(write_backbone(tmp_path, TOWERS[tower]), targets=ALL_TARGETS)
    particles.all_logits(torch.rand(2, 3, 32, 32)).square().sum().backward()
    assert len(list(particles.adapters.parameters())) >= 3 * 6 * 2
    for name, weight in particles.adapters.named_parameters():
        assert (weight.grad.flatten(1).norm(dim=1) > 0).all(), name
    assert all(weight.grad is None for weight in particles.tower.parameters())


PACKED_FLOPS = {torch.ops.mkldnn._linear_pointwise: lambda rows, *_, out_shape: 2 * rows[-1] * math.prod(out_shape)}


@pytest.mark.parametrize("tower", ["plain", "siglip"])
@torch.no_grad()
def test_cost_follows_the_adapted_blocks_and_the_particles_drawn(tmp_path, tower):
    backbone = write_backbone(tmp_path, TOWERS[tower])

    def cost(drawn, **options):
        particles = adapters(backbone, rank=1, **options)
        with FlopCounterMode(display=False, custom_mapping=PACKED_FLOPS) as counter:
            particles(torch.rand(1, 3, 32, 32), torch.arange(drawn)[:, None])
        return counter.get_total_flops()

    assert cost(2, count=4) < 1.1 * cost(2, count=2)
    extra_for_all_blocks = cost(3, last_blocks=3) - cost(1, last_blocks=3)
    assert cost(3, last_blocks=1) - cost(1, last_blocks=1) < 0.45 * extra_for_all_blocks


def test_the_head_equals_open_clips_zero_shot_classifier(backbone):
    loaded = load_backbone(AdapterModel(backbone=backbone))
    words, templates = ["cat", "great white shark"], ["a {}", "a bad photo of the {}."]
    expected = open_clip.build_zero_shot_classifier(loaded.clip, open_clip.get_tokenizer(backbone), words, templates)
    head = zero_shot_head(loaded, words, templates, torch.device("cpu"))
    assert_close(head.weight, expected.T)
    assert_close(head.scale, loaded.clip.logit_scale.exp())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "RN50"}, "RN50 has no ViT"),
        ({"backbone": "convnext_base"}, "convnext_base has no ViT"),
        ({"backbone": "ViT-B32"}, "Similar names.*ViT-B-32"),
        ({"backbone": "ViT-B-32"}, "Use model.backbone=ViT-B-32-quickgelu"),
        ({"pretrained": "opnai"}, "model.pretrained: 'opnai'"),
        ({"pretrained": __file__}, "pickles are not opened"),
        ({"lora": {"last_blocks": 13}}, "model.lora.last_blocks is 13"),
    ],
)
def test_unusable_backbones_are_refused_without_loading_them(settings, message):
    with pytest.raises(DiscoError, match=message):
        check_backbone(AdapterModel(**settings))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_adapters_gradients_equal_those_through_open_clips_own_activation(backbone, precision):
    particles, images = adapters(backbone), torch.rand(3, 3, 32, 32)
    plain = copy.deepcopy(particles)
    plain.tower.uses_silu = False
    found, expected = (
        torch.autograd.grad(each.all_logits(images, rounding).square().sum(), list(each.adapters.parameters()))
        for each, rounding in ((particles, precision), (plain, "fp32"))
    )
    assert particles.tower.uses_silu
    for gradient, wanted in zip(found, expected, strict=True):
        assert (gradient - wanted).norm() < {"fp32": 1e-4, "bf16": 0.1}[precision] * wanted.norm()
