import json
import re
import shutil
from pathlib import Path

import open_clip
import pytest
import torch
from helpers import ALL_TARGETS, RECIPE, adapters, events, refusal, weights, write_backbone
from peft import LoraConfig, get_peft_model
from test_adapters import TOWERS, logits_of
from torch.testing import assert_close

import clip_disco
from clip_disco import store
from clip_disco.cli import main
from clip_disco.config.reading import read_settings
from clip_disco.config.recipe import Recipe

IMAGES = torch.rand(3, 3, 32, 32)


def run(*arguments):
    assert main(list(map(str, arguments))) == 0


@pytest.fixture
def exported(tmp_path, gated_set):
    run("export", gated_set, tmp_path / "out")
    return tmp_path / "out"


@pytest.mark.parametrize("tower", ["plain", "siglip", "eva01", "eva02"])
@pytest.mark.parametrize("targets", [["c_fc", "c_proj"], ALL_TARGETS, ["q", "v"], ["k"]], ids="+".join)
def test_the_model_cards_code_gives_each_particles_logits_and_the_folders_assemble(
    tmp_path, monkeypatch, tower, targets
):
    backbone = write_backbone(tmp_path / "backbone", TOWERS[tower])
    model = f"model={{backbone: '{backbone}', particles: 3, lora: {{rank: 2, last_blocks: 2, targets: {targets}}}}}"
    store.save_set(
        tmp_path, adapters(backbone, targets=targets, last_blocks=2), read_settings(Recipe, RECIPE, [model]), ""
    )
    run("export", tmp_path, tmp_path / "out")
    monkeypatch.chdir(tmp_path / "out")
    code = re.search(r"```python\n(.*?)```", (tmp_path / "out" / "README.md").read_text(), re.DOTALL)[1]
    code = code.replace("local-dir:backbone", backbone)  # as the card says to
    for index, expected in enumerate(clip_disco.load(tmp_path).particle_logits(IMAGES)):
        card = {}
        exec(code.replace("particle_0", f"particle_{index}"), card)
        assert_close(card["logits"](IMAGES), expected, atol=1e-4, rtol=0)
    run("assemble", tmp_path / "again", ".")
    assert_close(weights(tmp_path / "again"), weights(tmp_path), atol=0, rtol=0)


def test_an_export_is_a_set_too_and_names_no_data_folder(exported, gated_set, colours):
    assert torch.equal(*(clip_disco.load(folder, seed=1)(IMAGES) for folder in (exported, gated_set)))
    texts = [path.read_text() for path in exported.rglob("*") if path.suffix in (".json", ".md")]
    assert not any(str(colours) in text or str(gated_set) in text for text in texts)
    assert f"Accuracy on {events(gated_set, 'test')[0]['images']} test images" in (exported / "README.md").read_text()


def test_chosen_folders_and_one_from_plain_peft_make_a_set(tmp_path, exported, gated_set, backbone):
    layers = [f"transformer.resblocks.{block}.mlp.{name}" for block in (1, 2) for name in ("c_fc", "c_proj")]
    config = LoraConfig(r=4, lora_alpha=0.5, use_rslora=True, target_modules=layers, init_lora_weights=False)
    own = get_peft_model(open_clip.create_model(backbone).eval().visual, config)
    own.save_pretrained(tmp_path / "own")
    run("assemble", tmp_path / "mixed", exported / "particle_3", tmp_path / "own")
    run("assemble", tmp_path / "alone", tmp_path / "own", f"like={gated_set}")
    original = clip_disco.load(gated_set)
    expected = torch.stack([original.particle_logits(IMAGES)[3], logits_of(own, original.particles, IMAGES)])
    assert_close(clip_disco.load(tmp_path / "mixed").particle_logits(IMAGES), expected, atol=0.02, rtol=0)
    assert_close(clip_disco.load(tmp_path / "alone")(IMAGES), expected[1], atol=0.02, rtol=0)


def test_what_does_not_fit_is_refused_and_leaves_nothing(tmp_path, exported, gated_set, cnn_set, backbone, capsys):
    new, first = tmp_path / "new", exported / "particle_0"
    assert "already exists" in refusal(capsys, "export", gated_set, exported)
    assert "set of CNNs" in refusal(capsys, "export", cnn_set, new)
    assert "not a PEFT adapter folder" in refusal(capsys, "assemble", new, gated_set)
    for name, options, message in (
        ("rank", {"r": 3}, "should have an adapter of rank 4"),
        ("wider", {"r": 4}, "no place for"),
        ("fewer", {"r": 4, "target_modules": ["c_fc"]}, "must adapt the same layers"),
    ):
        config = LoraConfig(**{"target_modules": ["c_fc", "c_proj"]} | options)
        get_peft_model(open_clip.create_model(backbone).visual, config).save_pretrained(tmp_path / name)
        assert message in refusal(capsys, "assemble", new, first, tmp_path / name)
    assert "like=SET_DIR" in refusal(capsys, "assemble", new, tmp_path / "rank")
    other = shutil.copytree(first, tmp_path / "other")
    (other / "clip_disco.json").write_text(
        json.dumps(json.loads((first / "clip_disco.json").read_text()) | {"classes": ["a", "b", "c"]})
    )
    assert "another backbone, class list or head" in refusal(capsys, "assemble", new, first, other)
    (other / "adapter_model.safetensors").rename(other / "adapter_model.bin")
    assert "Pickled adapters are not opened" in refusal(capsys, "assemble", new, other)
    assert not list(tmp_path.glob("*new*"))


def test_an_export_shows_no_local_path_on_its_card_and_no_home_anywhere(tmp_path, gated_set, backbone, monkeypatch):
    home = Path(backbone.removeprefix("local-dir:")).parent
    monkeypatch.setenv("HOME", str(home))
    run("export", gated_set, tmp_path / "out")
    texts = {path: path.read_text() for path in (tmp_path / "out").rglob("*") if path.suffix in (".json", ".md")}
    assert not any(str(home) in text for text in texts.values()) and "~" not in texts[tmp_path / "out" / "README.md"]
    run("assemble", tmp_path / "again", tmp_path / "out")
    assert store.read_manifest(tmp_path / "again").seen == store.read_manifest(gated_set).seen is not None


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_an_adapter_on_changed_weights_is_refused(tmp_path, gated_set, backbone, capsys, start):
    layers = [f"transformer.resblocks.{block}.mlp.{name}" for block in (1, 2) for name in ("c_fc", "c_proj")]
    config = LoraConfig(r=4, target_modules=layers, init_lora_weights=start)
    get_peft_model(open_clip.create_model(backbone).visual, config).save_pretrained(tmp_path / "own")
    assert f"initialised with '{start}'" in refusal(
        capsys, "assemble", tmp_path / "new", tmp_path / "own", f"like={gated_set}"
    )
