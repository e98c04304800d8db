"""The guard over real HTTP, alone and with replicas around a real Redis server."""

import io
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import chain

import pytest
from guarded_sets import near, pictures, with_guard
from test_serving import form, serving
from torchvision.utils import save_image

from clip_disco import DiscoError


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, cnn_set):
    return with_guard(cnn_set, tmp_path_factory.mktemp("guarded"))


def pngs(images):
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        save_image(image, file, "PNG")
    return [file.getvalue() for file in files]


def statuses(client, files, key="a"):
    return [
        client.post("/predict", content=file, headers={"Authorization": f"Bearer {key}"}).status_code for file in files
    ]


@contextmanager
def redis_server(port, folder):
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--dir", folder, "--save", "3600 1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("Ready to accept" in line for line in server.stdout)
            yield
        finally:
            server.terminate()


def test_it_is_on_by_default_tells_nothing_when_it_refuses_and_outlasts_the_server(guarded, tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_state_path", lambda name: tmp_path)
    first, second = (pngs(near(image, 8)) for image in pictures(2))
    with serving(guarded, guard={}, answer="scores") as (client, _):
        answer = client.post("/predict", content=first[0]).json()
        assert statuses(client, first[1:6]) == [200] * 4 + [429] and client.get("/health").json()["guard"]
        mixed = client.post("/predict", files=form(first[6], *second[:5], b"text"))
        assert [found.get("status") for found in mixed.json()["predictions"]] == [429, *[None] * 5, 400]
        metrics = client.get("/metrics").text
        assert 'images_total{outcome="refused"} 2.0' in metrics and "guard_queries 12.0" in metrics
    with serving(guarded, guard={}, answer="scores") as (client, _):
        assert client.post("/predict", content=first[0]).json() == answer
        one, other = (client.post("/predict", content=files[7]) for files in (first, second))
    for reply in (one, other):
        assert (reply.status_code, reply.headers["Retry-After"], reply.content) == (429, "86400", one.content)


def test_a_key_can_have_its_own_scope_or_be_trusted(guarded, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text("{a: {key: a}, b: {key: b}, camera: {key: c, guarded: false}}")
    probes, guard = pngs(near(pictures(1)[0], 3)), {"scope": "key", "limit": 2, "file": str(tmp_path / "memory")}
    with serving(guarded, guard=guard, keys=str(keys)) as (client, _):
        assert [statuses(client, probes, key) for key in "abc"] == [[200, 200, 429], [200, 200, 429], [200] * 3]


@pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")
def test_two_replicas_share_one_limit_and_one_quota_and_refuse_while_redis_is_down(guarded, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {"redis_url": f"redis://127.0.0.1:{port}", "guard": {}, "answer": "scores", "api_key": "a"}
    options |= {"quota": "40/year"}
    probes, others, key = pngs(near(pictures(1)[0], 26)), pngs(pictures(20, seed=2)), {"Authorization": "Bearer a"}
    with pytest.raises(DiscoError, match="CLIP_DISCO_REDIS_URL"), serving(guarded, **options):
        pass
    with ExitStack() as replicas:
        with redis_server(port, tmp_path):
            (one, _), (two, _) = (replicas.enter_context(serving(guarded, **options)) for _ in range(2))
            with ThreadPoolExecutor(8) as pool:
                found = [*chain(*pool.map(statuses, [one, two] * 4, [probes[start:24:8] for start in range(8)]))]
            assert (found.count(200), found.count(429)) == (5, 19)
            first, again = (client.post("/predict", content=others[0], headers=key).json() for client in (one, two))
            assert first == again and 'outcome="replayed"} 1.0' in two.get("/metrics", headers=key).text
        assert statuses(one, others[1:2]) == statuses(two, others[:1]) == [503] == [one.get("/health").status_code]
        with redis_server(port, tmp_path), serving(guarded, **options) as (three, _):
            assert statuses(one, probes[24:25]) == statuses(three, probes[25:]) == [429]
            assert statuses(two, others[1:7]) + statuses(one, others[7:14]) == [200] * 12 + [429]
    with ExitStack() as replica:  # the guard alone fails closed too
        with redis_server(port, tmp_path):
            client, _ = replica.enter_context(serving(guarded, **options | {"quota": None}))
        assert statuses(client, others[-1:]) == [503]
