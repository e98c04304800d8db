"""Over real HTTP, on loopback."""

import io
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from helpers import COLOURS, refusal
from PIL import Image

from clip_disco.config.use import Serving
from clip_disco.loading import saved_digest
from clip_disco.serving import decoding
from clip_disco.serving.keys import Keys
from clip_disco.serving.predictor import Predictor
from clip_disco.serving.server import create_app, http_server
from clip_disco.serving.service import Service


def png(colour, size=(20, 20)):
    file = io.BytesIO()
    Image.new("RGB", size, COLOURS[colour]).save(file, "PNG")
    return file.getvalue()


def form(*files):
    return [("file", (f"{number}.png", file)) for number, file in enumerate(files)]


class Held(Predictor):
    """Records its batches, and answers only once it is released."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.sizes, self.entered, self.released = [], threading.Event(), threading.Event()
        self.released.set()

    def __call__(self, pixels):
        self.sizes.append(len(pixels))
        self.entered.set()
        assert self.released.wait(30)
        return super().__call__(pixels)


@contextmanager
def serving(set_dir, wrap=lambda app: app, api_key=None, redis_url=None, **options):
    settings = Serving(**{"precision": "fp32", "guard": {"enabled": False}} | options)
    predictor = Held(str(set_dir), settings)
    app = create_app(Service(predictor, settings, redis_url), settings, Keys(settings, api_key))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, server = f"http://127.0.0.1:{listener.getsockname()[1]}", http_server(wrap(app), settings)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=address, trust_env=False, timeout=30) as client:
                yield client, predictor
        finally:
            predictor.released.set()
            server.should_exit = True
            thread.join()


def test_the_command_serves_labels_on_loopback_behind_its_key(cnn_set, tmp_path):
    command = [sys.executable, "-c", "from clip_disco.cli import main; main()", "serve", cnn_set, "port=0"]
    variables = os.environ | {"CLIP_DISCO_API_KEY": "k3y", "XDG_STATE_HOME": str(tmp_path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=variables) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
            with httpx.Client(base_url=address, trust_env=False, timeout=30) as client:
                health = client.get("/health").json()
                assert (health["status"], health["set"]) == ("ok", saved_digest(cnn_set)) and health["version"]
                links = re.findall(r'(?:src|href)="(.*?)"', client.get("/docs").text)
                assert len(links) > 1 and all(link[0] == "/" and client.get(link).is_success for link in links)
                assert "/predict" in client.get("/openapi.json").json()["paths"]
                for headers in ({}, {"Authorization": "Bearer k3"}, {"Authorization": "Bearer é".encode()}):
                    assert client.post("/predict", content=png("red"), headers=headers).status_code == 401
                answer = client.post("/predict", content=png("red"), headers={"Authorization": "Bearer k3y"})
                assert answer.json() == {"predictions": [{"label": "red", "index": 2}]}
        finally:
            server.terminate()


def test_an_empty_key_and_a_seed_are_refused(cnn_set, monkeypatch, capsys):
    monkeypatch.setenv("CLIP_DISCO_API_KEY", "")
    assert "set but empty" in refusal(capsys, "serve", cnn_set, "port=0")
    assert "seed: unknown key" in refusal(capsys, "serve", cnn_set, "seed=1")


def test_requests_share_passes_but_not_draws_or_answers(gated_set):
    colours = [*COLOURS] * 6
    with (
        serving(gated_set, answer="top-2", batch_size=8, router={"spread": 0.1}) as (client, predictor),
        ThreadPoolExecutor(20) as pool,
    ):
        predictor.released.clear()
        pending = [pool.submit(client.post, "/predict", content=png(colour)) for colour in colours]
        together = pool.submit(client.post, "/predict", files=form(*map(png, colours)))
        assert predictor.entered.wait(30) and client.get("/health").status_code == 200
        predictor.released.set()
        answers = [answer for reply in (*pending, together) for answer in reply.result().json()["predictions"]]
    assert [answer["label"] for answer in answers] == colours * 2
    assert all(set(answer) == {"label", "index", "scores"} and len(answer["scores"]) == 2 for answer in answers)
    assert len({answer["scores"][1]["probability"] for answer in answers}) == 36
    assert max(predictor.sizes) == 8 and len(predictor.sizes) < 19


def test_bad_and_oversized_uploads_get_a_4xx_and_no_pass(cnn_set):
    multipart = {"Content-Type": "multipart/form-data; boundary=x"}
    part = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + png("red") + b"\r\n"
    whole_form = 2 * part + b"--x--\r\n"
    cases = [
        ({"content": b""}, 400),
        ({"content": b"%!PS-Adobe-3.0 EPSF-3.0"}, 400),
        ({"content": png("red")[:50]}, 400),
        ({"json": {"url": "cat.png"}}, 400),
        ({"files": form(b"", b"text")}, 400),
        ({"content": whole_form[:-9], "headers": multipart}, 400),
        ({"files": {"note": (None, "no file")}}, 400),
        ({"content": b"junk", "headers": multipart}, 400),
        ({"content": b"junk", "headers": {"Content-Type": "multipart/form-data"}}, 400),
        ({"content": b"x" * 5001}, 413),
        ({"content": iter([b"x" * 3000] * 2)}, 413),
        ({"content": png("red", (101, 100))}, 413),
        ({"files": form(*[png("red")] * 4)}, 413),
    ]
    with serving(cnn_set, max_bytes=5000, max_pixels=10_000, max_batch=3, max_queue=3) as (client, predictor):
        assert [client.post("/predict", **request).status_code for request, _ in cases] == [
            status for _, status in cases
        ]
        assert not predictor.sizes
        assert client.post("/predict", content=whole_form, headers=multipart).status_code == 200
        assert client.post("/predict", files=form(*[png("red", (100, 100))] * 3)).status_code == 200


def test_a_full_queue_gets_a_503_and_recovers(cnn_set):
    with serving(cnn_set, max_queue=2) as (client, predictor), ThreadPoolExecutor(1) as pool:
        predictor.released.clear()
        pending = pool.submit(client.post, "/predict", files=form(png("red"), png("blue")))
        assert predictor.entered.wait(30)
        refused = client.post("/predict", content=png("red"))
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        predictor.released.set()
        assert pending.result().status_code == client.post("/predict", content=png("red")).status_code == 200


@pytest.mark.parametrize("hangs_up", [False, True])
def test_a_stalled_upload_gives_its_place_back(cnn_set, hangs_up):
    with serving(cnn_set, max_queue=1, upload_seconds=0.3) as (client, _):
        with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30) as stalled:
            stalled.sendall(b"POST /predict HTTP/1.1\r\nHost: test\r\nContent-Length: 99\r\n\r\nhalf")
            if hangs_up:
                stalled.shutdown(socket.SHUT_WR)
            assert stalled.recv(12) == (b"" if hangs_up else b"HTTP/1.1 408")
        assert 200 in (client.post("/predict", content=png("red")).status_code for _ in range(100))


def test_a_bad_file_fails_alone(cnn_set):
    with serving(cnn_set, max_pixels=10_000) as (client, _):
        reply = client.post("/predict", files=form(b"text", png("red"), png("red", (101, 100)), png("blue")))
    found = [answer.get("label") or answer["status"] for answer in reply.json()["predictions"]]
    assert (reply.status_code, found) == (200, [400, "red", 413, "blue"])


def test_the_bytes_in_flight_are_bounded(cnn_set):
    image = png("red")
    with serving(cnn_set, max_queue_bytes=len(image) + 1) as (client, predictor), ThreadPoolExecutor(1) as pool:
        predictor.released.clear()
        pending = pool.submit(client.post, "/predict", content=image)
        assert predictor.entered.wait(30) and client.post("/predict", content=image).status_code == 503
        predictor.released.set()
        assert pending.result().status_code == client.post("/predict", content=image).status_code == 200


def test_huge_images_hold_up_no_small_one_and_are_dropped_when_their_client_leaves(cnn_set, monkeypatch):
    monkeypatch.setattr(decoding, "SMALL", 500)
    monkeypatch.setattr(decoding, "LARGE", 1000)
    decode, begun, entered, released = decoding.decode, [], threading.Event(), threading.Event()

    def slow_when_huge(stored, preprocess, name, max_pixels):
        if decoding.pixel_count(stored) == 1600:
            begun.append(name)
            entered.set()
            assert released.wait(30)
        return decode(stored, preprocess, name, max_pixels)

    monkeypatch.setattr(decoding, "decode", slow_when_huge)
    with serving(cnn_set, max_pixels=2000) as (client, predictor):
        request = client.build_request("POST", "/predict", files=form(*[png("red", (40, 40))] * 3))
        head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as leaving:
            leaving.sendall(f"POST /predict HTTP/1.1\r\n{head}\r\n".encode() + request.read())
            assert entered.wait(30) and client.post("/predict", content=png("blue")).status_code == 200
            assert client.post("/predict", content=png("blue", (50, 50))).status_code == 413
        assert any('status="499"' in client.get("/metrics").text or time.sleep(0.01) for _ in range(3000))
        released.set()
        assert client.post("/predict", content=png("red", (40, 40))).status_code == 200
    assert begun == ["number 1"] * 2 and predictor.sizes == [1, 1]


@pytest.mark.parametrize("sent", [b"", b"POST /predict HTTP/1.1\r\nHost: te"])
def test_a_connection_without_a_request_is_closed_but_a_slow_answer_is_awaited(cnn_set, sent):
    with serving(cnn_set, idle_seconds=0.2) as (client, predictor), ThreadPoolExecutor(1) as pool:
        predictor.released.clear()
        pending = pool.submit(client.post, "/predict", content=png("red"))
        assert predictor.entered.wait(30)
        for _ in range(2):
            with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30) as idle:
                idle.sendall(sent)
                assert idle.recv(1) == b""
        predictor.released.set()
        assert pending.result().status_code == 200


def test_each_key_has_its_quota_and_the_operator_sees_what_happened(cnn_set, tmp_path, capsys):
    (keys := tmp_path / "keys.yaml").write_text('ann: {key: a, quota: 3/year}\n"b\\nob": {key: b, metrics: true}')

    def send(key, count):
        return client.post("/predict", files=form(*[png("red")] * count), headers={"Authorization": f"Bearer {key}"})

    with serving(cnn_set, api_key="c", keys=str(keys), quota="2/year") as (client, _):
        sent = [("a", 2), ("a", 2), ("a", 1), ("a", 1), ("b", 3), ("b", 2), ("c", 2), ("c", 1), ("d", 1)]
        replies = [send(*pair) for pair in sent]
        assert [reply.status_code for reply in replies] == [200, 429, 200, 429, 413, 200, 200, 429, 401]
        assert int(replies[1].headers["Retry-After"]) > 86400
        hidden, shown = (client.get("/metrics", headers={"Authorization": f"Bearer {key}"}) for key in "ab")
        assert (client.get("/metrics").status_code, hidden.status_code) == (401, 403)
    for line in ('images_total{outcome="answered"} 7', 'requests_total{status="429"} 3', "request_seconds_count 9"):
        assert f"clip_disco_{line}.0" in shown.text
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert len(lines) == 12 and "red" not in re.findall(r"\w+", json.dumps(lines))
    assert {(line["caller"], line["status"], line.get("answered")) for line in lines} > {
        ("b\nob", 200, 2),
        (None, 401, None),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "should be YAML"),
        ("ann: {key: s3cret", "should be YAML"),
        ("ann: s3cret", "ann needs a `key`"),
        ("ann: {key: s3cret, quota: often}", "ann.quota: should be like"),
        ("{ann: {key: s3cret}, bob: {key: s3cret}}", "the same key"),
    ],
)
def test_a_bad_file_of_keys_is_refused_without_showing_them(tmp_path, capsys, text, message):
    (tmp_path / "keys.yaml").write_text(text)
    shown = refusal(capsys, "serve", tmp_path, f"keys={tmp_path / 'keys.yaml'}")
    assert message in shown and "s3cret" not in shown
