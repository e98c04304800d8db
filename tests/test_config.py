import subprocess
import sys

import pytest
from helpers import RECIPE

from clip_disco import DiscoError
from clip_disco.config.reading import read_settings, validate
from clip_disco.config.recipe import Recipe
from clip_disco.config.shipped import find_recipe, shipped_recipes
from clip_disco.evaluation.plan import Plan


@pytest.mark.parametrize("path", [find_recipe(name) for name in shipped_recipes()], ids=lambda path: path.stem)
def test_shipped_recipes_survive_being_resolved_and_read_again(path):
    recipe = read_settings(Recipe, path)
    assert validate(Recipe, recipe.model_dump(mode="json")) == recipe


def test_values_convert_by_the_type_of_their_key(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("output_dir: 1e3\ndata: {source: 007}\ntrain: {lr: 1e-4}\nmodel: {head: {descriptions: {no: 1}}}")
    recipe = read_settings(Recipe, path, ["train.weight_decay=1e-2", "seed=010"])
    assert (recipe.output_dir, recipe.data.source, recipe.seed) == ("1e3", "007", 10)
    assert (recipe.train.lr, recipe.train.weight_decay) == (1e-4, 1e-2)
    assert recipe.model.head.descriptions == {"no": "1"}


def test_overrides_take_lists_nulls_and_paths_as_typed():
    overrides = ["model.lora.targets=[q, v]", "model.lora.last_blocks=null", "output_dir=a #1: ${b}=c"]
    recipe = read_settings(Recipe, RECIPE, overrides)
    assert (recipe.model.lora.targets, recipe.model.lora.last_blocks) == (["q", "v"], None)
    assert recipe.output_dir == "a #1: ${b}=c"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "recipe.yaml"
    path.write_text(RECIPE.read_text(), encoding=encoding, newline="\r\n")
    assert read_settings(Recipe, path) == read_settings(Recipe, RECIPE)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.learning_rate=1", "train.learning_rate: unknown key"),
        ("model.lora.rnak=1", "model.lora.rnak: unknown key"),
        ("seed.x=1", "seed.x: unknown key"),
        ("train.lr=fast", "train.lr: "),
        ("model.pretrained=", "model.pretrained: "),
        ("train.lr=nan", "train.lr: "),
        ("train.lr=-1", "train.lr: "),
        ("model.particles=2.5", "model.particles: "),
        ("model.lora.targets=[c_fc, qkv]", "model.lora.targets.1: "),
        ("model.lora.targets=[]", "model.lora.targets: "),
        ("model.head.templates=a photo", "model.head.templates.0: "),
        ("model.backbone=vgg16", "model.lora: unknown key"),
        ("router.size=6", "router.size is 6"),
        ("train=3", "train: should be a section"),
        ("train.lr", "key=value"),
    ],
)
def test_mistakes_are_refused_by_name(override, message):
    with pytest.raises(DiscoError, match=message):
        read_settings(Recipe, RECIPE, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "`seed` is set twice"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("- seed", "key: value"),
        ("seed: " + "[" * 5000, "not valid YAML"),
        ("", "output_dir: must be set"),
    ],
    ids=["repeated key", "python tag", "list", "deep nesting", "empty"],
)
def test_bad_files_are_refused(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(DiscoError, match=message):
        read_settings(Recipe, tmp_path / "recipe.yaml")


def test_epsilons_take_fractions_but_not_pixel_levels():
    assert read_settings(Plan, None, ["epsilons=[8/255, 0.05]"]).epsilons == [8 / 255, 0.05]
    with pytest.raises(DiscoError, match="epsilons"):
        read_settings(Plan, None, ["epsilons=8"])


def test_a_bad_recipe_is_refused_before_torch_is_imported():
    program = (
        "import sys; from clip_disco.cli import main\n"
        f"print(main(['finetune', {str(RECIPE)!r}, 'train.lr=x']), 'torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "2 False\n"


def test_a_whole_number_may_have_an_exponent_but_no_mark_between_thousands():
    plan = read_settings(Plan, None, ["queries=1e4", "images=2.0", "minutes=1.500"])
    assert (plan.queries, plan.images, plan.minutes) == (10_000, 2, 1.5)
    for text in ("10.000", "10,000"):
        with pytest.raises(DiscoError, match=r"^queries: .*write 10000"):
            read_settings(Plan, None, [f"queries={text}"])
