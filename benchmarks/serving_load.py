"""Load `clip-disco serve` on loopback with 32 clients, some uploads bad, and compare it with the same work in process.

python benchmarks/serving_load.py SET_DIR IMAGE_FOLDER
"""

import argparse
import asyncio
import re
import ssl
import subprocess
import sys
import time
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

import httpx
import numpy as np

from clip_disco.config.use import Serving
from clip_disco.data.walk import images_below
from clip_disco.hardware import keep_freed_memory
from clip_disco.serving.predictor import Predictor
from clip_disco.serving.uploads import decode_uploads

CLIENTS, BAD_EVERY, FILES = 32, 10, 256


def in_process(predictor: Predictor, files: list[bytes], seconds: float) -> float:
    """Images a second, decoded and answered in full batches."""
    settings, stream, count, start = Serving(), cycle(files), 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        batch = list(islice(stream, settings.batch_size))
        count += len(predictor(decode_uploads(batch, predictor.preprocess, settings.max_pixels)))
    return count / elapsed


async def over_http(address: str, files: list[bytes], seconds: float) -> None:
    bad = cycle([b"", b"not an image", files[0][: len(files[0]) // 2]])
    uploads = (next(bad) if number % BAD_EVERY == 0 else file for number, file in enumerate(cycle(files), 1))
    statuses: Counter[int] = Counter()
    tls = ssl.create_default_context()  # unused, but each client would spend a while building its own
    waits, start = [], time.perf_counter()

    async def one_client() -> None:
        async with httpx.AsyncClient(base_url=address, trust_env=False, verify=tls, timeout=60) as client:
            while (sent := time.perf_counter()) - start < seconds:
                status = (await client.post("/predict", content=next(uploads))).status_code
                statuses[status] += 1
                if status == 200:
                    waits.append(time.perf_counter() - sent)

    await asyncio.gather(*(one_client() for _ in range(CLIENTS)))
    median, slow = 1000 * np.quantile(waits, [0.5, 0.99])
    rate = statuses[200] / (time.perf_counter() - start)
    print(f"Over HTTP: {rate:.1f} images/s; statuses {dict(statuses)}; median {median:.0f} ms, p99 {slow:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set_dir")
    parser.add_argument("images", type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    keep_freed_memory()
    files = [Path(path).read_bytes() for path in sorted(images_below(options.images))[:FILES]]
    predictor = Predictor(options.set_dir, Serving())
    in_process(predictor, files, 1)
    print(f"In process, before: {in_process(predictor, files, options.seconds / 6):.1f} images/s")
    command = [sys.executable, "-c", "from clip_disco.cli import main; main()", "serve", options.set_dir, "port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(found[0] for line in server.stderr or () if (found := re.search(r"http://\S+", line)))
            asyncio.run(over_http(address, files, options.seconds))
        finally:
            server.terminate()
    print(f"In process, after: {in_process(predictor, files, options.seconds / 6):.1f} images/s")


if __name__ == "__main__":
    main()
