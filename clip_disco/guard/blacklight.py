"""A baseline, Blacklight (Li et al., USENIX Security 2022): refuse a query that shares pixel hashes with another."""

import copy
from collections import ChainMap, Counter
from typing import Self

import numpy as np
from torch import Tensor

# The paper's settings. Its window is 20 values for CIFAR-10, and 50 for MNIST and ImageNet.
QUANTUM, HASHES, MOST_SHARED = 50, 50, 25
SMALL_WINDOW, WINDOW, SMALL_SIDE = 20, 50, 32


class Blacklight:
    def __init__(self, seed: int = 0) -> None:
        self._seed, self._queries = seed, 0
        self._holders: ChainMap[int, list[int]] = ChainMap()  # the queries that have each hash

    def branch(self) -> Self:
        """One that knows the queries so far, and keeps its later ones to itself."""
        other = copy.copy(self)
        other._holders = self._holders.new_child()
        return other

    def fingerprint(self, image: Tensor) -> list[int]:
        """The largest hashes of all windows over the salted and quantised pixels."""
        values = (255 * image).round().permute(1, 2, 0).flatten().cpu().numpy().astype(np.uint64)
        secrets = np.random.default_rng(self._seed)
        levels = (values + secrets.integers(255, size=len(values), dtype=np.uint64)) % 255 // QUANTUM
        window = min(SMALL_WINDOW if len(image) == 3 and image.shape[1] <= SMALL_SIDE else WINDOW, len(levels))
        # A secret multiply-and-add hash stands in for the paper's SHA-3, which takes far longer on 150,000 windows.
        weights = secrets.integers(2**64, size=window, dtype=np.uint64)
        hashes = np.sort(np.lib.stride_tricks.sliding_window_view(levels, window) @ weights)
        return hashes[np.append(hashes[:-1] != hashes[1:], True)][-HASHES:].tolist()

    def refuses(self, fingerprint: list[int]) -> bool:
        """And remembers it."""
        shared = Counter(query for value in fingerprint for query in self._holders.get(value, ()))
        for value in fingerprint:
            self._holders[value] = [*self._holders.get(value, ()), self._queries]
        self._queries += 1
        return max(shared.values(), default=0) > MOST_SHARED
