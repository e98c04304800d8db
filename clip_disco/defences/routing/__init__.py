"""Draw a route for each image, answer along it, and work out how often the drawn routes answer correctly."""

from clip_disco.config.recipe import RouterSettings
from clip_disco.defences.routing.base import Router
from clip_disco.defences.routing.gated import GatedRouter
from clip_disco.defences.routing.subset import SubsetRouter

__all__ = ["GatedRouter", "Router", "SubsetRouter", "router_for"]


def router_for(settings: RouterSettings, particles: int) -> Router:
    if particles == 1:
        return SubsetRouter(1, 1)
    settings.check_fits(particles)
    if settings.policy == "gated":
        return GatedRouter(particles, settings.size, settings.spread or 0.0, settings.replacement)
    return SubsetRouter(particles, settings.size, settings.replacement)
