"""Load `clip-disco serve` on loopback with 32 clients, some uploads bad, first without and then with huge ones.

python benchmarks/serving_load.py SET_DIR IMAGE_FOLDER [key=value ...]
"""

import argparse
import asyncio
import io
import re
import resource
import ssl
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
from PIL import Image

from clip_disco.config.use import Serving
from clip_disco.data.images import decode
from clip_disco.data.walk import images_below
from clip_disco.hardware import keep_freed_memory
from clip_disco.serving.predictor import Predictor

CLIENTS, HUGE_CLIENTS, BAD_EVERY = 32, 3, 10
HUGE_SIDE, HUGE_MODES = 8000, ("RGB", "RGBA", "I;16", "LA")


def huge_png(mode: str) -> bytes:
    file = io.BytesIO()
    Image.new(mode, (HUGE_SIDE, HUGE_SIDE)).save(file, "PNG")
    return file.getvalue()


async def over_http(address: str, uploads: Iterator[bytes], huge: list[bytes], seconds: float) -> None:
    statuses: Counter[int] = Counter()
    tls = ssl.create_default_context()  # unused, but each client would spend a while building its own
    waits, start = [], time.perf_counter()

    async def one_client(sends_huge: bool) -> None:
        async with httpx.AsyncClient(base_url=address, trust_env=False, verify=tls, timeout=600) as client:
            while (sent := time.perf_counter()) - start < seconds:
                files = [("file", file) for file in (huge if sends_huge else [next(uploads)])]
                statuses[status := (await client.post("/predict", files=files)).status_code] += 1
                if status == 200 and not sends_huge:
                    waits.append(time.perf_counter() - sent)

    await asyncio.gather(*(one_client(bool(huge) and number < HUGE_CLIENTS) for number in range(CLIENTS)))
    seconds = time.perf_counter() - start  # the last requests end after the time is up
    median, slow, slowest = np.quantile(waits, [0.5, 0.99, 1])
    print(
        f"{'With' if huge else 'Without'} huge uploads: statuses {dict(statuses)}; {len(waits) / seconds:.1f} small "
        f"images/s, which waited a median of {median:.2f} s, p99 {slow:.2f} s, at most {slowest:.2f} s"
    )


def in_process(set_dir: str, files: list[bytes], seconds: float) -> None:
    """The same work without a server or a guard: decode a full batch, and answer it."""
    predictor, uploads, batches, start = Predictor(set_dir, Serving()), cycle(files), 0, 0.0
    while not batches or time.perf_counter() - start < seconds:
        predictor([decode({"bytes": next(uploads), "path": None}, predictor.preprocess) for _ in range(CLIENTS)])
        start, batches = start or time.perf_counter(), batches + 1  # the first warms up
    print(f"In process: {(batches - 1) * CLIENTS / (time.perf_counter() - start):.1f} images/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set_dir")
    parser.add_argument("images", type=Path)
    parser.add_argument("keys", nargs="*", help="for the server")
    parser.add_argument("--seconds", type=float, default=30)
    options = parser.parse_args()
    files = [Path(path).read_bytes() for path in sorted(images_below(options.images))]
    bad, huge = cycle([b"", b"not an image", files[0][: len(files[0]) // 2]]), list(map(huge_png, HUGE_MODES))
    uploads = (next(bad) if number % BAD_EVERY == 0 else file for number, file in enumerate(cycle(files), 1))
    with TemporaryDirectory() as state:
        command = [sys.executable, "-c", "from clip_disco.cli import main; main()", "serve", options.set_dir, "port=0"]
        command += [f"guard.file={state}/memory", *options.keys]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
            try:
                address = next(found[0] for line in server.stderr or () if (found := re.search(r"http://\S+", line)))
                for added in ([], huge):
                    asyncio.run(over_http(address, uploads, added, options.seconds))
            finally:
                server.terminate()
    print(f"The server's peak memory: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9:.2f} GB")
    keep_freed_memory()  # as the server does
    in_process(options.set_dir, files, options.seconds)


if __name__ == "__main__":
    main()
