"""What the guard adds to an answer, in processor time on one thread, and what the ways to share its memory cost.

python benchmarks/guard_cost.py SET_DIR [--redis URL] [--postgres URL]

Name only servers of your own that hold nothing else. --postgres needs pgvector there, and `pip install psycopg`.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any

import redis
import torch
from torch import Tensor
from torch.nn import functional as F

import clip_disco

SIZES, SHARED_SIZE, INDEXED_SIZE = (100_000, 1_000_000), 100_000, 10_000
NEIGHBOURS = 150  # that the last tier counts


def milliseconds(work: Callable[[], object], clock: Callable[[], float], repeats: int = 15) -> float:
    """The median."""
    times = []
    for _ in range(repeats):
        start = clock()
        work()
        times.append(1000 * (clock() - start))
    return sorted(times)[repeats // 2]


def descriptors(count: int, width: int) -> Tensor:
    return F.normalize(torch.randn(count, width), dim=1)


def filled_guard(model: Any, size: int, **keys: Any) -> Any:
    guard = clip_disco.Guard(model, capacity=size, **keys)
    for _ in range(size // 50_000):
        guard.memory.remember(descriptors(50_000, guard.likeness.whitening.shape[1]))
    return guard


def own_work(guard: Any) -> Callable[[], object]:
    """All of a guarded answer but the model's pass, whose time varies by more than this takes."""
    shape, values = guard.model.preprocess.shape, len(guard.likeness.mean)
    logits = torch.zeros(1, len(guard.model.classes))

    class NoPass:
        def answers(self, model: Any, images: Tensor, goes_on: Callable[[Tensor], bool]) -> Tensor:
            goes_on(torch.randn(1, values))
            return logits

    object.__setattr__(guard.likeness, "features", NoPass())
    return lambda: guard(torch.rand(1, *shape))


def in_redis_index(client: Any, vectors: Tensor) -> float:
    def ask() -> None:
        vector = descriptors(1, vectors.shape[1]).numpy().tobytes()
        client.execute_command("VSIM", "trial", "FP32", vector, "COUNT", NEIGHBOURS)
        client.execute_command("VADD", "trial", "FP32", vector, str(time.time_ns()))

    steps = client.pipeline(transaction=False)
    for number, vector in enumerate(vectors.numpy()):
        steps.execute_command("VADD", "trial", "FP32", vector.tobytes(), number)
    steps.execute()
    return milliseconds(ask, time.perf_counter)


def in_postgres(url: str, vectors: Tensor) -> float:
    def ask() -> None:
        vector = str(descriptors(1, vectors.shape[1])[0].tolist())
        database.execute("SELECT count(*) FROM trial WHERE v <#> %s::halfvec < -0.4", [vector])
        database.execute("INSERT INTO trial VALUES (%s::halfvec)", [vector])

    with import_module("psycopg").connect(url, autocommit=True) as database:
        database.execute("CREATE EXTENSION IF NOT EXISTS vector")
        database.execute(f"CREATE TEMPORARY TABLE trial (v halfvec({vectors.shape[1]}))")
        for vector in vectors[:100].tolist():  # a scan takes as long over copies
            database.execute(
                "INSERT INTO trial SELECT %s::halfvec FROM generate_series(1, %s)", [str(vector), len(vectors) // 100]
            )
        return milliseconds(ask, time.perf_counter)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("set_dir", "--redis", "--postgres"):
        parser.add_argument(name)
    options = parser.parse_args()
    torch.set_num_threads(1)
    model = clip_disco.load(options.set_dir)
    alone, batched = (
        milliseconds(partial(model, torch.rand(size, *model.preprocess.shape)), time.process_time, 3) / size
        for size in (1, 32)
    )
    print(f"An answer: {alone:.1f} ms alone, and {batched:.1f} ms in a batch of 32")
    for size in SIZES:
        with TemporaryDirectory() as folder:
            guard = filled_guard(model, size, file=f"{folder}/memory")
            added, width = milliseconds(own_work(guard), time.process_time), guard.likeness.whitening.shape[1]
        print(
            f"The guard with {size:,} queries: {added:.1f} ms, {added / alone:.1%} and {added / batched:.1%} of those"
        )
    if options.redis:
        client = redis.Redis.from_url(options.redis)
        shared = milliseconds(own_work(filled_guard(model, SHARED_SIZE, redis=client)), time.perf_counter)
        print(f"By the clock, through Redis streams, with {SHARED_SIZE:,} queries: {shared:.1f} ms")
        indexed = in_redis_index(client, descriptors(INDEXED_SIZE, width))
        print(f"Redis's own approximate vector search, with {INDEXED_SIZE:,}: {indexed:.1f} ms")
    if options.postgres:
        scanned = in_postgres(options.postgres, descriptors(SHARED_SIZE, width))
        print(f"pgvector's exact search, with {SHARED_SIZE:,}: {scanned:.1f} ms")


if __name__ == "__main__":
    main()
