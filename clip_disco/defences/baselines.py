"""The undefended baselines: the same particles behind routers that always choose alike."""

from clip_disco.defences.disco import Disco
from clip_disco.particles.base import Particles
from clip_disco.routing import SubsetRouter


def single(particles: Particles) -> Disco:
    """Particle 0 alone."""
    return Disco(particles, SubsetRouter(particles=1, size=1))


def ensemble(particles: Particles) -> Disco:
    """The mean logits of all particles."""
    return Disco(particles, SubsetRouter(particles.count, size=particles.count))
