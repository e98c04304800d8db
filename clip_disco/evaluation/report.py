"""The results of a plan, as `results.json` and as a table."""

import json
from pathlib import Path
from typing import Any

from clip_disco.config.plan import AttackSettings, Plan
from clip_disco.evaluation.harness import AttackResult
from clip_disco.evaluation.selection import Selection
from clip_disco.files import set_aside, write_atomically
from clip_disco.intervals import Estimate, accuracy_estimate
from clip_disco.routing import SubsetRouter
from clip_disco.terminal import print_table


class Report:
    """Written again after each row, so an interrupted run keeps what it finished."""

    def __init__(self, folder: Path, set_dir: Path, plan: Plan, chosen: Selection) -> None:
        self.path, self.set_dir, self.plan, self.chosen = folder / "results.json", set_dir, plan, chosen
        self.rows: list[dict[str, Any]] = []

    def add(
        self,
        defence: str,
        router: SubsetRouter,
        precision: str,
        settings: AttackSettings,
        result: AttackResult,
    ) -> None:
        if not self.rows:
            set_aside(self.path)
        clean = accuracy_estimate(self.chosen.clean_scores[defence])
        self.rows.append(
            {
                "defence": defence,
                "router": str(router),
                "attack": settings.attack,
                "strategy": "plain",
                "epsilon": settings.epsilon,
                "queries": settings.queries,
                "images": len(result.scores),
                "robust_accuracy": result.robust_accuracy,
                "interval": result.interval,
                "scoring": "exact" if router.is_listable else f"{settings.draws} draws",
                "query_precision": precision,
                "mean_queries": result.queries.double().mean().item(),
                "clean_accuracy": clean.mean,
                "clean_interval": (clean.low, clean.high),
                "clean_images": len(self.chosen.clean_scores[defence]),
                "image_scores": result.scores.tolist(),
                "image_queries": result.queries.tolist(),
            }
        )
        contents = {
            "set": str(self.set_dir),
            "plan": self.plan.model_dump(mode="json"),
            "image_positions": self.chosen.positions,
            "images_dropped": self.chosen.dropped,
            "notes": self.notes(),
            "rows": self.rows,
        }
        write_atomically({self.path: json.dumps(contents, indent=1).encode()})

    def notes(self) -> list[str]:
        plan, count = self.plan, len(self.chosen.labels)
        notes = [
            f"Robust accuracy is over {count} {plan.data.split} images that every defence always classifies "
            f"correctly; {self.chosen.dropped} others were dropped. "
            f"Clean accuracy is over the {self.rows[0]['clean_images']} images scanned."
        ]
        if count < plan.images:
            notes.append(f"The plan asks for {plan.images} images, but the data has only {count} reliable ones.")
        if "single" in plan.defences and not plan.baseline:
            notes.append("`single` is particle 0 of this set. baseline=SET_DIR names a separately trained model.")
        if "disco" in plan.defences:
            notes.append(
                "The attacker is not adaptive and has no surrogate. One who removes the routing noise, or "
                "transfers from a public backbone, leaves less: read Disco's figure as an upper bound."
            )
        return notes

    def print(self) -> None:
        header = ["Defence", "Attack", "Epsilon", "Clean (95% interval)", "Robust (95% interval)", "Mean queries"]
        rows = [
            [
                f"{row['defence']} ({row['router']})",
                row["attack"],
                f"{row['epsilon']:.4g}",
                Estimate(row["clean_accuracy"], *row["clean_interval"]),
                Estimate(row["robust_accuracy"], *row["interval"]),
                f"{row['mean_queries']:.0f}",
            ]
            for row in self.rows
        ]
        title = f"{len(self.chosen.labels)} images, at most {self.plan.queries} queries each"
        print_table(title, header, rows, [*self.notes(), f"Saved in {self.path}"])
