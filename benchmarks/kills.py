"""Kill one training command at random moments, rerun it each time, and compare the result with an unbroken run.

python benchmarks/kills.py RECIPE [key=value ...]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KILLS = 20
COMMAND = [sys.executable, str(Path(__file__).parents[1] / "scripts" / "finetune.py"), *sys.argv[1:]]


def start(folder: Path) -> tuple[subprocess.Popen, float]:
    """The process, and the time at which it began to train: a kill during the imports would show nothing."""
    process = subprocess.Popen(
        [*COMMAND, f"output_dir={folder}", "train.checkpoint_seconds=0"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    )
    assert process.stderr
    said = []
    for line in process.stderr:
        said.append(line)
        if line.startswith(b"Training") or b"finished set" in line:
            return process, time.monotonic()
    sys.exit(b"".join(said).decode())


def outcome(folder: Path) -> tuple[str, list[dict]]:
    log = [json.loads(line) | {"seconds": None} for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return json.loads((folder / "set.json").read_text())["weights_sha256"], log


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, broken = Path(scratch, "unbroken"), Path(scratch, "broken")
        process, began = start(unbroken)
        process.communicate()
        seconds, moments = time.monotonic() - began, random.Random(0)
        for kill in range(1, KILLS + 1):
            process, _ = start(broken)
            time.sleep(moments.uniform(0, 2 * seconds / KILLS))
            was_running = process.poll() is None
            process.kill()
            process.communicate()
            lines = (broken / "metrics.jsonl").read_text().splitlines() if (broken / "metrics.jsonl").exists() else []
            writing = ", while saving" * any(broken.glob(".*.partial"))
            print(f"kill {kill}: {'after' if was_running else 'too late, after'} {len(lines)} log lines{writing}")
        start(broken)[0].communicate()
        same_weights, same_log = (
            first == second for first, second in zip(outcome(unbroken), outcome(broken), strict=True)
        )
    print(f"Same weights: {same_weights}. Same log: {same_log}.")
    sys.exit(0 if same_weights and same_log else 1)


if __name__ == "__main__":
    main()
