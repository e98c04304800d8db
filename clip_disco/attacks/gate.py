"""What an attack learns of a guard that stands before the model, and what it can do to it."""

import torch
from torch import Tensor


class Gate:
    """This one stands for no guard: every query is answered."""

    capacity = 0  # of its memory, where other queries can push the attacker's own out

    def __init__(self, clean: Tensor) -> None:
        self.photos = clean  # the attacker's own, to hide his probes in
        self.is_lost = torch.zeros(len(clean), dtype=torch.bool, device=clean.device)  # a wrong answer can be replayed
        self.refused = self.is_lost.clone()  # whether each image's latest query was

    def work_in_turn(self, images: int) -> None:
        """From now on, each query is followed by one about each of so many other images, less one."""

    def fill(self, indices: Tensor, count: int) -> None:
        """Send `count` unrelated images in the place of each image's queries. `Oracle.fill` charges them."""

    def describe(self, images: Tensor) -> Tensor | None:
        """The guard's descriptors as far as public weights give them, with gradients."""
        return None
