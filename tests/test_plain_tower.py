"""A set on a plain CLIP ViT loads without open_clip, and to the very same answers."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import TINY_VISION, adapters, clip_overrides, finetune, write_backbone

import clip_disco
from clip_disco import DiscoError, store
from clip_disco.models.plain_tower import plain_layout


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_both_ways_of_loading_give_the_same_answers(hardened_set, backbone, precision):
    quick, full = (
        clip_disco.load(hardened_set, seed=0, precision=precision, pretrained=place)
        for place in (None, backbone.removeprefix("local-dir:"))
    )
    assert type(quick.particles.tower.visual) is not type(full.particles.tower.visual)
    images = torch.rand(3, 3, 32, 32)
    assert torch.equal(quick(images), full(images))


def test_predict_imports_no_slow_library(hardened_set, colours):
    slow = {"open_clip", "torchvision", "datasets", "timm", "scipy", "accelerate", "torch._dynamo"}
    run = f"main(['predict', {str(hardened_set)!r}, {str(colours / 'val/red/0.png')!r}])"
    code = f"import sys; from clip_disco.cli import main; assert {run} == 0; print({slow} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("set()\n")


@pytest.mark.parametrize(
    ("vision", "is_plain"),
    [({}, True), ({"pool_type": "avg"}, False), ({"ls_init_value": 0.5}, False), ({"no_ln_pre": True}, False)],
)
def test_only_a_tower_that_can_be_rebuilt_is_called_plain(tmp_path, vision, is_plain):
    tower = adapters(write_backbone(tmp_path, TINY_VISION | vision, quick_gelu=False)).tower
    assert bool(plain_layout(tower, None)) == is_plain


def test_other_weights_in_the_same_place_are_refused(tmp_path, backbone, colours):
    own = shutil.copytree(Path(backbone.removeprefix("local-dir:")), tmp_path / "backbone")
    folder = finetune(tmp_path / "set", *clip_overrides(f"local-dir:{own}", colours), "train.max_steps=1")
    assert store.read_manifest(folder).plain
    write_backbone(own, seed=1)
    with pytest.raises(DiscoError, match="fingerprint"):
        clip_disco.load(folder)
