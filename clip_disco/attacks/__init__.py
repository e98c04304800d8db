"""Attacks, one to a file. Each sees only an oracle, and returns one image for each that it was given."""

from collections.abc import Callable

from torch import Generator, Tensor

from clip_disco.attacks.oracle import Oracle
from clip_disco.attacks.square import square_linf
from clip_disco.config.plan import AttackName, AttackSettings

Attack = Callable[[Oracle, Tensor, AttackSettings, Generator], Tensor]

ATTACKS: dict[AttackName, Attack] = {"square-linf": square_linf}
