import os
import subprocess
import sys
import zipfile

from helpers import ROOT, cnn_overrides, refusal


def test_the_wheel_alone_trains_a_shipped_recipe_and_reports(tmp_path, colours):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    program = (
        "import sys, clip_disco.cli as cli\n"
        "assert 'site' in cli.__file__\n"
        "status = cli.main(['finetune', 'quickstart', *sys.argv[1:]])\n"
        "sys.exit(status or cli.main(['attack', 'runs/quickstart', 'queries=10']))"
    )
    command = [sys.executable, "-c", program, *cnn_overrides(colours), "train.epochs=8"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert "Robust accuracy" in (tmp_path / "runs/quickstart/attack/results.html").read_text(encoding="utf-8")
    assert (tmp_path / "site/clip_disco/exchange/model_card.md").is_file()


def test_an_unknown_recipe_lists_the_shipped_ones(capsys):
    assert "imagenet_clip_hardened, mnist" in refusal(capsys, "finetune", "quikstart")
