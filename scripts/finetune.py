"""accelerate launch scripts/finetune.py RECIPE.yaml [key=value ...]"""

import sys

from clip_disco.cli import main

if __name__ == "__main__":
    sys.exit(main(["finetune", *sys.argv[1:]]))
