"""Time the standard suite with and without its shortcuts, or its first attack against torchattacks' Square.

    python benchmarks/suite_speed.py shortcuts SET_DIR images=16 [key=value ...]
    python benchmarks/suite_speed.py square SET_DIR images=16

Times are the processor's, so use one thread. They leave out the calibration and the attacker's copy.
"""

import argparse
import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import clip_disco
from clip_disco.config.reading import read_values
from clip_disco.evaluation.cache import IMAGES_FOLDER
from clip_disco.evaluation.results import Results
from clip_disco.files import read_tensors
from clip_disco.hardware import keep_freed_memory, resolve_precision
from clip_disco.intervals import Estimate, accuracy_estimate
from clip_disco.reports.tables import radius
from clip_disco.terminal import print_table

BUDGETS = (12, 25, 50, 100, 200, 400, 1000)


def timed(set_dir: Path, keys: dict[str, Any], **changes: Any) -> tuple[float, Results]:
    shutil.rmtree(Path(keys["output_dir"]) / IMAGES_FOLDER, ignore_errors=True)
    start, found = time.process_time(), clip_disco.benchmark(model=set_dir, **keys | changes)
    assert found
    return time.process_time() - start, found.data


def shortcuts(set_dir: Path, keys: dict[str, Any]) -> None:
    # Prepares what both runs need, with next to no attack.
    timed(set_dir, keys, queries=4, transfer={"steps": 1, "samples": 1}, curve_points=0)
    (quick_seconds, quick), (full_seconds, full) = (timed(set_dir, keys, shortcuts=flag) for flag in (True, False))
    rows = [
        [case.defence, radius(case), case.opponent]
        + [str(Estimate(each.robust_accuracy, *each.interval)) for each in (case, whole)]
        for case, whole in zip(quick.worst_cases, full.worst_cases, strict=True)
    ]
    title = f"{quick_seconds:.0f} s with shortcuts and {full_seconds:.0f} s without: {full_seconds / quick_seconds:.2f}"
    print_table(title, ["Defence", "Radius", "Opponent", "With shortcuts", "Without"], rows)


def square(set_dir: Path, keys: dict[str, Any]) -> None:
    """Ours takes the least budget that leaves no more than the peer does. Both query the same model."""
    import torchattacks

    _, chosen = timed(set_dir, keys, defences="disco", attacks="evolution-linf", queries=1, curve_points=0)
    images, labels = read_tensors(Path(keys["output_dir"]) / str(chosen.clean_file), "images", "labels").values()
    model = clip_disco.load(set_dir, precision=resolve_precision("auto", images.device))
    epsilon, start = chosen.rows[0].epsilon, time.process_time()
    attacked = torchattacks.Square(model, "Linf", epsilon, BUDGETS[-1], p_init=0.8)(images, labels)
    with torch.no_grad():
        left = accuracy_estimate(model.variant(0).accuracy(attacked, labels, chosen.plan["draws"]))
    rows = [["torchattacks' Square", BUDGETS[-1], left, f"{time.process_time() - start:.0f}"]]
    for queries in BUDGETS:
        start, settings = time.process_time(), {"epsilon": epsilon, "queries": queries, "draws": chosen.plan["draws"]}
        own = accuracy_estimate(clip_disco.evaluate(model, images, labels, attack="evolution-linf", **settings).scores)
        rows.append(["evolution-linf", queries, own, f"{time.process_time() - start:.0f}"])
        if own.mean <= left.mean:
            break
    print_table(f"{len(images)} images, with their scoring", ["Attack", "Queries", "Robust", "Seconds"], rows)


def main() -> None:
    races = {"shortcuts": shortcuts, "square": square}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("race", choices=races)
    parser.add_argument("set_dir", type=Path)
    parser.add_argument("keys", nargs="*", help="of a plan")
    options = parser.parse_args()
    keep_freed_memory()
    with TemporaryDirectory() as folder:
        races[options.race](options.set_dir, {"output_dir": folder} | read_values(None, options.keys))


if __name__ == "__main__":
    main()
