"""The recipes that come with the package."""

from pathlib import Path

from clip_disco.errors import DiscoError

PACKAGE = Path(__file__).parents[1]
# A wheel has them inside the package, and a checkout beside it.
FOLDER = PACKAGE / "recipes" if (PACKAGE / "recipes").is_dir() else PACKAGE.parent / "recipes"
PAPER_PLANS = FOLDER / "paper" / "plans"


def shipped_recipes() -> list[str]:
    paths = (path for path in FOLDER.rglob("*.yaml") if path.parent != PAPER_PLANS)
    return sorted(path.relative_to(FOLDER).with_suffix("").as_posix() for path in paths)


def find_recipe(name: str) -> Path:
    """The user's own file of that name comes first."""
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    if name not in shipped_recipes():
        raise DiscoError(f"{name}: no such file. The shipped recipes are {', '.join(shipped_recipes())}.")
    return FOLDER / f"{name}.yaml"
