"""What an attack is: an object whose fields are its settings, and which says for itself what it needs."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from clip_disco.attacks.norms import Norm
from clip_disco.attacks.rng import Rng
from clip_disco.config.reading import Settings
from clip_disco.registry import Registry, default_name

Share = Annotated[float, Field(gt=0, le=1)]
Sees = Literal["scores", "labels", "nothing"]
# Whose network the attacker differentiates: one that he was given, his own copy of the set, or the victim's.
SurrogateKind = Literal["given", "copy", "victim"]

AVERAGING = frozenset({"eot", "eot-long"})
ALL_STRATEGIES = AVERAGING | {"transfer-start", "remeasure", "match", "denoise", "reverse", "large-steps"}


class Attack(Settings):
    """Subclass it, give it fields for its settings, and write `run`. docs/extending.md has an example."""

    name: ClassVar[str] = ""  # by default, the class's own in lower case with hyphens
    section: ClassVar[str] = ""  # the plan key that holds its fields; by default, its name
    norm: ClassVar[Norm] = "linf"
    sees: ClassVar[Sees] = "scores"
    surrogate: ClassVar[SurrogateKind | None] = None
    strategies: ClassVar[frozenset[str]] = AVERAGING  # the parts of a strategy that change this attack
    can_target: ClassVar[bool] = True
    knows_guard: ClassVar[bool] = False  # whether it reads `oracle.gate`, and does something about a refusal

    @abstractmethod
    def run(self, oracle: Any, rng: Rng) -> None:
        """Leave the result in the oracle: a `LabelOracle` where the attack sees labels, or else a `ScoreOracle`."""

    @classmethod
    def title(cls) -> str:
        """Its name in plans and reports. A subclass does not inherit its parent's."""
        return vars(cls).get("name") or default_name(cls)

    @classmethod
    def plan_key(cls) -> str:
        return cls.section or cls.title().replace("-", "_")

    def as_in_paper(self) -> Self:
        """With the defaults of `protocol=paper`."""
        return self

    def gradients(self, queries: int, is_random: bool) -> int:
        """How many gradients of the surrogate it takes for one image, to estimate its time."""
        return 0


ATTACKS = Registry(Attack, "clip_disco.attacks")  # type: ignore[type-abstract]
