"""Other people's models: their outputs, transformers' checkpoints, several at once, behind a URL, and protected."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from helpers import attack, refusal
from starlette.responses import Response
from test_serving import png, serving
from torch import nn
from toy_models import brightness, grey, zeros

import clip_disco
from clip_disco import DiscoError
from clip_disco.cli import main
from clip_disco.defences import remote
from clip_disco.defences.external import ExternalModel

FACTORY = """
import torch

def colours(sharpness=10):
    def model(images):
        return sharpness * images.mean((2, 3))
    model.classes = ["red", "green", "blue"]
    return model

def duller():
    return colours(5)
"""


@pytest.fixture
def factory(tmp_path, monkeypatch):
    (tmp_path / "colour_models.py").write_text(FACTORY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("colour_models", None)


@pytest.mark.parametrize(
    "packed",
    [lambda logits: (logits, None), lambda logits: {"logits": logits}, lambda logits: SimpleNamespace(logits=logits)],
)
def test_logits_are_found_in_a_models_output(packed):
    result = clip_disco.evaluate(lambda images: packed(brightness(images)), grey(0.49, 0.1), zeros(2), queries=400)
    assert result.scores.tolist() == [0, 1]


def test_probabilities_are_recognised_where_only_some_classes_are_picked():
    def model(images):
        return images.mean((2, 3)).softmax(1)

    model.classes, model.counter, images = ["a", "b", "c"], 3, torch.rand(2, 3, 4, 4)
    torch.testing.assert_close(ExternalModel(model, images, classes=["c", "a"])(images), model(images)[:, [2, 0]].log())


def test_a_transformers_checkpoint_brings_its_classes_size_and_normalisation(tmp_path, colours):
    import transformers as hf

    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1, "intermediate_size": 8}
    config = hf.ViTConfig(image_size=16, patch_size=8, id2label=dict(enumerate(["red", "blue", "green"])), **sizes)
    network = hf.ViTForImageClassification(config).eval()
    network.classifier.bias.data[0] = 50
    network.save_pretrained(tmp_path / "vit")
    hf.ViTImageProcessor(size={"height": 16, "width": 16}, image_std=[0.1] * 3).save_pretrained(tmp_path / "vit")
    plan = ["--model", str(tmp_path / "vit"), f"data.source={colours}", "defences=[single, rf]", "noise.rf=0.1"]
    assert set(attack(None, tmp_path, *plan, "queries=2")["image_classes"]) == {"red"}
    images, loaded = torch.rand(2, 3, 16, 16), hf.ViTForImageClassification.from_pretrained(tmp_path / "vit")
    protected = clip_disco.protect(loaded, (images, zeros(2)), strength=0)
    torch.testing.assert_close(protected(images), network((images - 0.5) / 0.1).logits)
    assert clip_disco.evaluate(network, images, zeros(2), queries=2).clean_accuracy == 1


def test_several_models_get_a_row_each(tmp_path, factory, colours, capsys):
    plan = ["--model", "colour_models:colours", "--model", "dull=colour_models:duller", f"data.source={colours}"]
    results = attack(None, tmp_path / "out", *plan, "model.image_size=8")
    assert [row["defence"] for row in results["rows"]] == list(results["requests"]) == ["colour_models:colours", "dull"]
    assert results["baselines"] == {"colour_models:colours": "colour_models:colours"}
    assert "two models are named" in refusal(capsys, "attack", *plan, "--model", "colour_models:colours")


@pytest.mark.parametrize(("answer", "name"), [("top-2", "evolution-linf"), ("label", "evolution-labels")])
def test_an_attack_through_http_counts_what_the_server_does(tmp_path, cnn_set, colours, monkeypatch, answer, name):
    arrived, refused = [], []

    def grudging(app):
        async def answering(scope, receive, send):
            if scope["type"] != "http" or arrived.append(1) or len(arrived) % 7:
                return await app(scope, receive, send)
            body = b""
            while (message := await receive()) and (body := body + message["body"]) and message.get("more_body"):
                pass
            refused.append(body.count(b"\x89PNG"))
            await Response(status_code=429, headers={"Retry-After": "0"})(scope, receive, send)

        return answering

    monkeypatch.setenv(remote.API_KEY, "k3y")
    with serving(cnn_set, grudging, "k3y", answer=answer) as (client, predictor):
        plan = ["--model", f"{client.base_url}?secret=1", f"data.source={colours}", "model.image_size=16", "draws=5"]
        results = attack(None, tmp_path, *plan, f"attacks={name}", "epsilons=0.5", "queries=80", "curve_points=0")
    assert refused and results["requests"] == {"single": sum(predictor.sizes) + sum(refused)}
    assert results["rows"][0]["clean_accuracy"] == 1 and results["rows"][0]["robust_accuracy"] < 0.5
    assert results["plan"]["quantize"] and "secret" not in json.dumps(results)


def test_a_server_that_refuses_or_is_gone_is_named(tmp_path, cnn_set, colours, monkeypatch, capsys):
    monkeypatch.setattr(remote, "RETRIES", remote.RETRIES.new(backoff_factor=0))
    monkeypatch.delenv(remote.API_KEY, raising=False)
    with serving(cnn_set, api_key="k3y") as (client, _):
        plan = ["attack", "--model", client.base_url, f"data.source={colours}", "model.image_size=16"]
        assert remote.API_KEY in refusal(capsys, *plan, f"output_dir={tmp_path}")
    assert "gave no answer" in refusal(capsys, *plan, f"output_dir={tmp_path}")


def test_protect_spends_the_allowed_accuracy_on_noise():
    images = (0.5 + 0.05 * torch.randn(3000, 1, 1, 1)).clamp(0, 1).expand(-1, 3, 4, 4)
    labels = brightness(images + 0.02 * torch.randn(3000, 1, 1, 1)).argmax(1)
    protected = clip_disco.protect(brightness, (images[:1000].numpy(), labels[:1000].numpy()), drop=0.03)
    before, after = ((model(images).argmax(1) == labels)[1000:].float().mean() for model in (brightness, protected))
    assert before - after == pytest.approx(0.03, abs=0.015) and protected.record.noise == "rnd"
    torch.manual_seed(0)
    first = protected(images)
    torch.manual_seed(0)
    assert not torch.equal(first, protected(images))
    with pytest.raises(DiscoError, match="cannot tell what noise costs"):
        clip_disco.protect(brightness, (images[:16], labels[:16]))


def test_a_protected_timm_model_is_saved_loaded_attacked_and_served(tmp_path, colours):
    network = timm.create_model("test_resnet", num_classes=3)
    network.get_classifier().bias.data = torch.tensor([0.0, 0, 50])
    names = {"label_names": ["green", "blue", "red"]}
    timm.models.save_for_hf(network, tmp_path / "net", names, safe_serialization=True)
    folder = clip_disco.protect(f"local-dir:{tmp_path / 'net'}", colours, strength=0.1, image_size=32).save(
        tmp_path / "set"
    )
    images, (first, again) = torch.rand(2, 3, 32, 32), (clip_disco.load(folder, seed=1) for _ in range(2))
    assert torch.equal(first(images), again(images)) and not torch.equal(first(images), first(images))
    assert isinstance(first, nn.Module) and (first.record.noise, first.noise) == ("rf", 0.1)
    rows = attack(folder, tmp_path / "out", "queries=2", "draws=2")["rows"]
    assert [(row["defence"], row["noise"]) for row in rows] == [("single", None), ("protected", 0.1)]
    with serving(folder) as (client, _):
        assert client.post("/predict", content=png("red")).json()["predictions"] == [{"label": "red", "index": 2}]


def test_a_protected_model_of_ones_own_must_be_named_and_the_same(tmp_path, factory, colours, capsys):
    folder = clip_disco.protect("colour_models:colours", colours, strength=0.01, image_size=8).save(tmp_path / "set")
    photo, model = colours / "val" / "blue" / "0.png", ["--model", "colour_models:colours"]
    assert main(["predict", str(folder), str(photo), *model, "format=jsonl"]) == 0
    assert json.loads(capsys.readouterr().out)["label"] == "blue"
    assert [row["clean_accuracy"] for row in attack(folder, tmp_path / "out", *model)["rows"]] == [1, 1]
    assert "answers otherwise" in refusal(capsys, "predict", folder, photo, "--model", "colour_models:duller")
    record = json.loads((folder / "protected.json").read_text())
    (folder / "protected.json").write_text(json.dumps(record | {"model": "colour_models:colours"}))
    assert "never runs code" in refusal(capsys, "predict", folder, photo)
    assert np.isfinite(clip_disco.load(folder, model="colour_models:colours")(np.zeros((1, 3, 8, 8))).numpy()).all()
