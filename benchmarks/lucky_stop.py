"""`clip-disco attack` with a flawed protocol: score attacks stop at a random model's first wrong answer.

    python benchmarks/lucky_stop.py SET_DIR [key=value ...]

It shows how far that rule flatters a defence. Its figures are not robustness, so they are printed and never kept.
"""

import sys
from tempfile import TemporaryDirectory
from unittest.mock import patch

from clip_disco import cli
from clip_disco.attacks import score_oracle

if __name__ == "__main__":
    # An ordinary run would reuse saved work, and could not tell that this rule had made it.
    with TemporaryDirectory() as folder, patch.object(score_oracle, "WRONG_ANSWERS_TO_STOP", 1):
        sys.exit(cli.main(["attack", *sys.argv[1:], f"output_dir={folder}"]))
