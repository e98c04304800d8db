import os
import tempfile

# Before `datasets` is imported: tests leave the user's cache alone and never ask the Hub for data.
DATASETS_CACHE = tempfile.TemporaryDirectory()
os.environ["HF_DATASETS_CACHE"] = DATASETS_CACHE.name
os.environ["HF_DATASETS_OFFLINE"] = "1"

import pytest  # noqa: E402
import torch  # noqa: E402
from helpers import (  # noqa: E402
    clip_overrides,
    cnn_overrides,
    finetune,
    hardened_overrides,
    write_backbone,
    write_colour_folders,
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return write_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    return write_colour_folders(tmp_path_factory.mktemp("colours"), {"train": 12, "val": 8})


@pytest.fixture(scope="session")
def clip_set(tmp_path_factory, backbone, colours):
    return finetune(tmp_path_factory.mktemp("clip_set"), *clip_overrides(backbone, colours), "train.epochs=12")


@pytest.fixture(scope="session")
def cnn_set(tmp_path_factory, colours):
    return finetune(tmp_path_factory.mktemp("cnn_set"), *cnn_overrides(colours), "train.epochs=8")


@pytest.fixture(scope="session")
def gated_set(tmp_path_factory, backbone, colours):
    overrides = [*clip_overrides(backbone, colours), "router.policy=gated", "router.spread=2", "train.epochs=12"]
    return finetune(tmp_path_factory.mktemp("gated_set"), *overrides)


@pytest.fixture(scope="session")
def hardened_set(tmp_path_factory, backbone, colours):
    return finetune(tmp_path_factory.mktemp("hardened_set"), *hardened_overrides(backbone, colours), "train.epochs=12")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield
