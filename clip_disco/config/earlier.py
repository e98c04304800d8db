"""What the recipes of sets of formats 1 to 3, which had neither hardening nor views, mean today."""

from typing import Any

from clip_disco.config.recipe import RETIRED, Recipe

AS_EARLIER: dict[str, Any] = {"train.hardening.passes": 0, "router.views": None, "router.strength": 1.0}


def upgrade_stored(recipe: dict[str, Any]) -> dict[str, Any]:
    """Change a stored recipe in place, and return its sections that no recipe has any more."""
    train, router = recipe["train"], recipe["router"]
    train["hardening"] = {"passes": 0}
    router |= {"policy": router.get("policy", "subset"), "views": None, "strength": 1.0}
    return {key: train.pop(key) for key in RETIRED if key in train}


def as_earlier(recipe: Recipe) -> Recipe:
    """For a run that an earlier release began or finished. A recipe that asks for something new stays as it is."""
    asked = recipe.train.model_fields_set | recipe.router.model_fields_set
    return recipe if asked & {"hardening", "views", "strength"} else recipe.changed(AS_EARLIER)
