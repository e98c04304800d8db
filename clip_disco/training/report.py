"""What a saved set scores on the test images, and what its defence costs."""

from dataclasses import asdict
from typing import Any

from torch import Tensor

from clip_disco.config.recipe import Recipe
from clip_disco.defences.disco import Disco
from clip_disco.intervals import accuracy_estimate, paired_difference
from clip_disco.terminal import print_table
from clip_disco.training.measure import HeldOut


def report_test(test: HeldOut, recipe: Recipe, untrained: Tensor | None = None) -> dict[str, Any]:
    """Print the table, and return the log's `test` event. `untrained` are the scores before the first step."""
    scores, disco = test.score(recipe.router, "fp32"), Disco.of(test.particles, recipe.router)
    accuracy, plain = accuracy_estimate(scores.routed), "Unhardened" if disco.particles.has_shared else "All particles"
    entry: dict[str, Any] = {"event": "test", **scores.summary(), "interval": [accuracy.low, accuracy.high]}
    lines = {f"Disco, {disco.routing}": accuracy, plain: accuracy_estimate(scores.ensemble)}
    if disco.is_random or recipe.model.particles > 1:
        cost = paired_difference(scores.routed, scores.ensemble)
        lines[f"Disco against {plain.lower()}, paired"] = cost
        entry["against_ensemble"] = asdict(cost)
    if untrained is not None:
        name = "class means" if getattr(recipe.model, "head").trainable else "zero-shot"  # noqa: B009
        name = "particle 0 of init_from" if recipe.init_from else name
        before, gain = accuracy_estimate(untrained), paired_difference(scores.routed, untrained)
        lines |= {f"Before training ({name})": before, "Disco's gain, paired": gain}
        entry |= {"before_training": asdict(before), "gain": asdict(gain)}
    if test.shows_progress:
        title = f"Accuracy of the saved set on {len(scores.routed)} test images"
        print_table(title, ["Model", "Accuracy (95% interval)"], list(lines.items()))
    return entry
