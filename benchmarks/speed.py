"""Race clip_disco against its peers: interleaved, on the same weights, after checking that the outputs agree.

    pip install -e ".[peers]" && pip install --no-deps torchattacks    # it pins an old `requests`
    python benchmarks/speed.py

It runs on a GPU where there is one. docs/performance.md describes each row.
"""

import argparse
from pathlib import Path

import torch

from clip_disco.hardware import keep_freed_memory
from clip_disco.terminal import print_table
from races import adapters, attacks, cnns, hardening, memory, overhead, runtimes
from races.timing import DEVICE, HEADER, Options

GROUPS = {
    "adapters": adapters.against_peft,
    "hardening": hardening.against_peft,
    "runtimes": runtimes.against_runtimes,
    "scaling": adapters.scaling,
    "memory": memory.peak_in_training,
    "attacks": attacks.against_libraries,
    "overhead": overhead.on_the_default,
    "overhead-cnns": overhead.on_cnns,
    "cnns": cnns.against_a_loop,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--backbone", default="ViT-B-32-quickgelu")
    parser.add_argument("--pretrained", default="openai", help="`random` downloads nothing")
    parser.add_argument("--mnist", default="ylecun/mnist", help="a data.source")
    parser.add_argument("--sets", type=Path, default=Path("runs/speed"), help="where the MNIST sets are trained, once")
    parser.add_argument("--compiled", action="store_true", help="also time compiled PEFT, which takes minutes")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = vars(parser.parse_args())
    groups, options = arguments.pop("groups"), Options(**arguments)
    keep_freed_memory()  # for every side alike
    machine = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    for name in groups:
        torch.manual_seed(0)
        print_table(f"{name}: {machine}, torch {torch.__version__}", HEADER, GROUPS[name](options))


if __name__ == "__main__":
    main()
