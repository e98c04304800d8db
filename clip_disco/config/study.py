"""The keys of the commands that measure a saved set. See docs/plans.md, docs/inspect.md and docs/defence.md."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from clip_disco.config.reading import Seed, Settings
from clip_disco.config.recipe import ReadingSettings, Text


class HeldOutData(ReadingSettings):
    """Which images to measure a set on. Unset keys come from the set's own recipe."""

    source: Text | None = None
    split: Literal["test", "validation", "all"] = "test"
    unseen: bool = False


class SetStudy(Settings):
    """The keys of every command that measures a saved set."""

    output_dir: Text | None = None
    seed: Seed = 0
    data: HeldOutData = HeldOutData()
    router: dict[str, Any] = Field(default={})
    pretrained: Text | None = None


class Tuning(Settings):
    data: HeldOutData = HeldOutData()
    router: dict[str, Any] = Field(default={})
    pretrained: Text | None = None


class Inspection(SetStudy):
    images: NonNegativeInt | None = None
    draws: PositiveInt = 1000
    region_image: NonNegativeInt = 0
    region_steps: Annotated[int, Field(ge=0, le=301)] | None = None
