"""Where a set's adapters lie in a whole open_clip model, by the names that PEFT gives them."""

from dataclasses import dataclass, field

from clip_disco.models.adapters import AdapterParticles
from clip_disco.models.lora import StackedLora

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
DESCRIPTION, HEAD = "clip_disco.json", "head.safetensors"
HALVES = ("qkv", "others")
PREFIX = "base_model.model."
FUSED_PARAMETER = ".in_proj_weight"


@dataclass
class Site:
    """One frozen matrix. Where it fuses q, k and v, their adapters join into one of several times the rank."""

    path: str  # of a linear module, or of attention's fused parameter
    parts: int
    loras: dict[int, StackedLora] = field(default_factory=dict)  # by the third of the rows that each adapts

    @property
    def is_parameter(self) -> bool:
        return self.path.endswith(FUSED_PARAMETER)

    @property
    def module(self) -> str:
        return self.path.removesuffix(FUSED_PARAMETER)


def sites(particles: AdapterParticles) -> list[Site]:
    found: dict[str, Site] = {}
    for block, layers in particles.adapters.items():
        for layer, lora in sorted(layers.items()):
            path, part = particles.tower.location(int(block), layer)
            found.setdefault(path, Site(f"visual.{path}", 1 if part is None else 3)).loras[part or 0] = lora
    return list(found.values())


def by_subfolder(places: list[Site]) -> dict[str, list[Site]]:
    """One adapter for a particle, or two where PEFT cannot adapt attention's parameter together with its `out_proj`."""
    fused = [site for site in places if site.is_parameter]
    if not fused or not any(site.path.endswith(".out_proj") for site in places):
        return {".": places}
    return dict(zip(HALVES, (fused, [site for site in places if not site.is_parameter]), strict=True))
