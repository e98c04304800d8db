"""Pictures that differ from one another, and sets whose guard was fitted on such."""

import shutil

import torch
from torch.nn import functional as F

import clip_disco
from clip_disco import store


def pictures(count, side=16, seed=1):
    coarse = torch.rand(count, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    return (F.interpolate(coarse, side, mode="bilinear") * 255).round() / 255


def near(image, count, radius=0.02):
    return (image + radius * torch.randn(count, *image.shape).sign()).clamp(0, 1)


def with_guard(set_dir, folder, images=None):
    shutil.copytree(set_dir, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("attack"))
    if images is None:
        images = pictures(600, store.read_manifest(folder).preprocess.size[0], seed=0)
    clip_disco.fit_guard(folder, (images, torch.arange(len(images)) % 3))
    return folder
