"""Over real HTTP, on loopback."""

import io
import os
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
import uvicorn
from helpers import COLOURS, refusal
from PIL import Image

from clip_disco.config.use import Serving
from clip_disco.serving.predictor import Predictor
from clip_disco.serving.server import create_app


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
def serving(set_dir, wrap=lambda app: app, api_key=None, **options):
    settings = Serving(precision="fp32", **options)
    predictor = Held(str(set_dir), settings)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = uvicorn.Server(uvicorn.Config(wrap(create_app(predictor, settings, api_key)), log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=address, trust_env=False, timeout=30) as client:
                yield client, predictor
        finally:
            predictor.released.set()
            server.should_exit = True
            thread.join()


def test_the_command_serves_labels_on_loopback_behind_its_key(cnn_set):
    command = [sys.executable, "-c", "from clip_disco.cli import main; main()", "serve", cnn_set, "port=0"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"CLIP_DISCO_API_KEY": "k3y"}
    ) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
            with httpx.Client(base_url=address, trust_env=False, timeout=30) as client:
                assert client.get("/health").json() == {"status": "ok"}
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
    cases = [
        ({"content": b""}, 400),
        ({"content": b"%!PS-Adobe-3.0 EPSF-3.0"}, 400),
        ({"content": png("red")[:50]}, 400),
        ({"json": {"url": "cat.png"}}, 400),
        ({"files": form(png("red"), b"text")}, 400),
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
