"""Tiny backbones, data and training runs that the tests share."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import open_clip
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from clip_disco.cli import main
from clip_disco.config.recipe import AdapterModel, CnnModel
from clip_disco.models.adapters import AdapterParticles
from clip_disco.models.backbone import load_backbone
from clip_disco.models.cnn import CnnParticles
from clip_disco.models.head import Head

ROOT = Path(__file__).parents[1]
RECIPE = ROOT / "recipes" / "quickstart.yaml"
FORMAT_1 = ROOT / "tests" / "fixtures" / "format_1"
COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
ALL_TARGETS = ["c_fc", "c_proj", "q", "k", "v", "out"]
UNDEFENDED = ["train.hardening.passes=0", "router.views=null"]  # but for the routing
TINY_VISION = {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 3}


def write_backbone(folder, vision=TINY_VISION, seed=0, **config):
    """A small open_clip model with random weights, in the folder layout that open_clip loads."""
    text = {"context_length": 20, "width": 16, "heads": 2, "layers": 1}
    config = {"embed_dim": 24, "quick_gelu": True, "vision_cfg": vision, "text_cfg": text, **config}
    folder.mkdir(exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    torch.manual_seed(seed)
    clip = open_clip.CLIP(**config)
    with torch.no_grad():
        for weight in clip.visual.parameters():
            if weight.ndim == 1:  # biases start at 0 and gains at 1, which would hide a dropped one
                weight.add_(0.1 * torch.randn_like(weight))
    save_file(clip.state_dict(), folder / "open_clip_model.safetensors")
    return f"local-dir:{folder}"


def write_colour_folders(root, sizes):
    """Noisy pictures of three colours; `sizes` maps each split folder to its images for each class."""
    generator = np.random.default_rng(0)
    for split, size in sizes.items():
        for name, colour in COLOURS.items():
            (root / split / name).mkdir(parents=True)
            for index in range(size):
                pixels = generator.normal(colour, 30, (36, 40, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{index}.png")
    return root


def adapters(backbone, count=3, classes=5, trained=True, **lora):
    """With `trained`, B is not zero, so that the adapters matter."""
    model = AdapterModel(backbone=backbone, particles=count, lora={"rank": 2, **lora})
    loaded = load_backbone(model)
    head = Head(torch.randn(classes, loaded.clip.embed_dim), scale=3.0)
    particles = AdapterParticles(loaded, model, [str(label) for label in range(classes)], head)
    for name, weight in particles.adapters.named_parameters():
        if trained and name.endswith("lora_B"):
            torch.nn.init.normal_(weight, std=0.02)
    return particles


def cnns(count=3, classes=5):
    model = CnnModel(backbone="mnist-cnn", particles=count, image_size=32)
    return CnnParticles(model, [str(label) for label in range(classes)])


def clip_overrides(backbone, data):
    return [
        f"model.backbone={backbone}",
        f"data.source={data}",
        "model.particles=4",
        "model.lora.last_blocks=2",
        "model.head.templates=a {}",
        "train.batch_size=12",
        "train.lr=5e-3",
        "train.precision=fp32",
        "router.policy=subset",
        *UNDEFENDED,
    ]


def hardened_overrides(backbone, data):
    """With the default defence."""
    plain = [key for key in clip_overrides(backbone, data) if key not in (*UNDEFENDED, "router.policy=subset")]
    return [*plain, "train.hardening.lr=5e-3"]


def cnn_overrides(data):
    return [
        "model={backbone: mnist-cnn, particles: 4, image_size: 16}",
        f"data.source={data}",
        "train.batch_size=12",
        "router.policy=subset",
        *UNDEFENDED,
    ]


def finetune(folder, *overrides):
    assert main(["finetune", str(RECIPE), f"output_dir={folder}", *overrides]) == 0
    return folder


def attack(set_dir, folder, *overrides):
    small = [f"output_dir={folder}", "attacks=square-linf", "queries=20", "images=4"]
    assert main(["attack", *([str(set_dir)] if set_dir else []), *small, *overrides]) == 0
    return json.loads((folder / "results.json").read_text())


def launch_two(script, *arguments):
    """What the script prints, run in two processes."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    command = [*launcher, ROOT / "scripts" / script, *arguments]
    return subprocess.run(command, check=True, timeout=240, env=loopback, stdout=subprocess.PIPE, text=True).stdout


def weights(folder):
    return load_file(folder / "particles.safetensors")


def events(folder, kind):
    entries = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [entry for entry in entries if entry["event"] == kind]


def refusal(capsys, *arguments):
    """The message of a command that must fail."""
    capsys.readouterr()
    assert main([str(argument) for argument in arguments]) == 2
    return capsys.readouterr().err
