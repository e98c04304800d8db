"""Attacks, one to a file. Each sees only an oracle, which holds the clean images and keeps the result."""

from collections.abc import Callable
from typing import Any

from clip_disco.attacks.draws import Draws
from clip_disco.attacks.hopskipjump import hopskipjump
from clip_disco.attacks.nes import nes
from clip_disco.attacks.pbo import pbo
from clip_disco.attacks.rays import rays
from clip_disco.attacks.signhunter import signhunter
from clip_disco.attacks.spaevo import spaevo
from clip_disco.attacks.sparse_rs import sparse_rs
from clip_disco.attacks.square import square_l2, square_linf
from clip_disco.attacks.transfer import transfer
from clip_disco.config.attack import AttackName, AttackSettings

# The oracle is a LabelOracle where the attack's kind sees labels, and otherwise a ScoreOracle.
Attack = Callable[[Any, AttackSettings, Draws], None]

ATTACKS: dict[AttackName, Attack] = {
    "square-linf": square_linf,
    "square-l2": square_l2,
    "nes-linf": nes,
    "nes-l2": nes,
    "signhunter-linf": signhunter,
    "signhunter-l2": signhunter,
    "sparse-rs": sparse_rs,
    "pbo": pbo,
    "hopskipjump": hopskipjump,
    "spaevo": spaevo,
    "rays": rays,
    "transfer": transfer,
    "transfer-l2": transfer,
    "transfer-momentum": transfer,
}
