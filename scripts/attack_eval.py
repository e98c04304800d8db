"""python scripts/attack_eval.py SET_DIR [PLAN.yaml] [key=value ...]"""

import sys

from clip_disco.cli import main

if __name__ == "__main__":
    sys.exit(main(["attack", *sys.argv[1:]]))
